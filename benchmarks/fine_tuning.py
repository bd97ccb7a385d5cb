"""What `--init` gains on a small data set whose commonest words the starter model lacks."""

import csv
import re
from pathlib import Path

from benchmarks import measure
from benchmarks.measure import Table
from benchmarks.workload import Workload
from captionry import starter
from captionry.storage.paths import Location

_SPLITS = ["train"] * 200 + ["val"] * 100 + ["test"] * 300
_NEW_WORDS = {
    "dog": "canine",
    "dogs": "canines",
    "man": "chap",
    "woman": "dame",
    "boy": "lad",
    "girl": "lass",
    "grass": "sward",
    "red": "crimson",
}
_VARIANTS = {
    "From scratch": [],
    "From scratch, with 5 times the epochs of MLE": ["--set=mle.epochs=50"],
    "`--init starter`": ["--init", starter.NAME],
}


def measure_fine_tuning(workload: Workload) -> Table:
    """The images are from Flickr8k's validation split, so the starter has not been trained on them."""
    if not workload.real_data:
        raise SystemExit("This suite needs --data.")
    yield "Start", "Validation CIDEr", "Test CIDEr", "Test BLEU-4", "Test captions with a new word"
    table = _write_table(workload, workload.real_data)
    for number, (name, words) in enumerate(_VARIANTS.items()):
        out = workload.scratch / f"fine-tuning-{number}"
        options = workload.build_options({"evaluation.meteor": False})
        measure.run_command("run", table, "--images", workload.real_data, "--out", out, "--overwrite", *words, *options)
        report = Location.from_uri(out / "report.json").read_json()
        scores = report["scores"]
        (low, high) = report["details"]["test"]["intervals"]["CIDEr"]
        captions = [row["caption"].split() for row in Location.from_uri(out / "predictions/test.json").read_json()]
        yield (
            name,
            f"{100 * scores['val']['CIDEr']:.1f}",
            f"{100 * scores['test']['CIDEr']:.1f} ({100 * low:.1f} to {100 * high:.1f})",
            f"{100 * scores['test']['Bleu_4']:.1f}",
            f"{sum(any(word in caption for word in _NEW_WORDS.values()) for caption in captions) / len(captions):.0%}",
        )


def _write_table(workload: Workload, data: Path) -> Path:
    file = workload.scratch / "fine-tuning.csv"
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(["image", "caption", "split"])
        for example, split in zip(workload.read_dataset(data).split("val"), _SPLITS, strict=False):
            for caption in example.captions:
                renamed = re.sub(r"\w+", lambda word: _NEW_WORDS.get(word[0], word[0]), caption.lower())
                writer.writerow([example.image, renamed, split])
    return file
