"""A model on COCO: invented objects, the accuracy of its confidence, and what fine-tuning on corrections costs."""

import json
import shutil
from pathlib import Path

import numpy as np

from benchmarks import measure
from benchmarks.chair import Chair
from benchmarks.measure import Table
from benchmarks.workload import Workload
from captionry import Captioner, starter
from captionry.data import ExampleTable
from captionry.metrics.caption_statistics import compute_caption_statistics
from captionry.metrics.image_statistics import PerImageStatistics
from captionry.text.tokenizer import tokenize
from captionry.training.calibration import compute_confidence_auc

_CORRECTION_COUNT = 10


def score_captions(workload: Workload) -> Table:
    directory = _get_coco_directory(workload)
    examples = _read_split(workload, "test")
    rows = _caption_images(workload, workload.model or starter.NAME, examples)
    captions = [row["caption"] for row in rows]
    image_statistics = PerImageStatistics(captions, list(examples.iterate_column("captions")))
    chair = Chair(directory / "synonyms.txt", directory / "objects.json").compute_scores(examples, captions)
    statistics = compute_caption_statistics(captions, set())

    yield f"Of {len(examples):,} test images", "Value"
    for name in ("CIDEr", "Bleu_4"):
        yield name, f"{100 * image_statistics.compute_scores()[name]:.1f}"
    yield "CHAIR-s", f"{chair.sentence_rate:.1%}"
    yield "CHAIR-i", f"{chair.instance_rate:.1%}"
    yield "Bad endings", f"{statistics['bad_endings']:.1%}"
    yield "Repeat a content word", f"{statistics['repeated_words']:.1%}"
    for name in ("log_probability", "confidence"):
        if rows[0][name] is not None:
            auc = compute_confidence_auc(np.array([row[name] for row in rows]), image_statistics.cider)
            yield f"AUC of {name} for the worst quarter", f"{auc:.3f}"


def fine_tune_on_corrections(workload: Workload) -> Table:
    """The corrections are one reference each of a few validation images. The other images are test images."""
    model = workload.model or starter.NAME
    corrected = _read_split(workload, "val")[-_CORRECTION_COUNT:]
    data_directory = workload.scratch / "corrections"
    data_directory.mkdir(parents=True, exist_ok=True)
    for example in corrected:
        image_file = Path(shutil.copy(example.path, data_directory))
        image_file.with_suffix(".txt").write_text(example.captions[0])
    tuned_model = workload.scratch / "corrected"
    options = ["--init", model, "--store", workload.store, "--set=evaluation.meteor=false"]
    measure.run_command("run", data_directory, "--out", tuned_model, "--overwrite", *options)

    test_examples = _read_split(workload, "test")
    yield "Model", f"Of {len(corrected)} corrections, written exactly", f"CIDEr on {len(test_examples):,} other images"
    for name, path in {"Starting": model, "Fine-tuned": tuned_model}.items():
        written = Captioner.load(path).caption(corrected.iterate_column("path"))
        pairs = zip(written, corrected.iterate_column("captions"), strict=True)
        learned_count = sum(tokenize(caption) == tokenize(references[0]) for caption, references in pairs)
        captions = [row["caption"] for row in _caption_images(workload, path, test_examples)]
        cider = PerImageStatistics(captions, list(test_examples.iterate_column("captions"))).compute_scores()["CIDEr"]
        yield name, str(learned_count), f"{100 * cider:.1f}"


def _get_coco_directory(workload: Workload) -> Path:
    if not (workload.real_data and (workload.real_data / "metadata.jsonl").is_file()):
        raise SystemExit("This suite needs --data: COCO's images with metadata.jsonl, objects.json and synonyms.txt.")
    return workload.real_data


def _read_split(workload: Workload, split: str) -> ExampleTable:
    return workload.read_dataset(_get_coco_directory(workload) / "metadata.jsonl").split(split)


def _caption_images(workload: Workload, model: Path | str, examples: ExampleTable) -> list[dict]:
    output = workload.scratch / "captions.jsonl"
    options = ["--model", model, "--scores", "--output", output, "--overwrite", "--store", workload.store]
    measure.run_command("caption", *examples.iterate_column("path"), *options)
    return [json.loads(line) for line in output.read_text().splitlines()]
