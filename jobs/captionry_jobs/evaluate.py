"""Decoding and scoring one split with a trained model or an ensemble."""

import functools
import logging
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from captionry.bundle.manifest import BundleManifest
from captionry.config.sections import CaptionOptions, DataSettings
from captionry.data import Dataset, read_dataset
from captionry.encoders.features import Features
from captionry.features.input_sources import InputSource
from captionry.inference.ensemble import Ensemble, Paths, to_path_list
from captionry.inference.input_files import list_dataset_files, list_model_spec_files
from captionry.inference.model_spec import ModelSpec, read_manifests
from captionry.metrics.results_files import is_results_file, write_results
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.leases import lease_entries
from captionry.storage.overwrite import require_writable
from captionry.storage.paths import Location, PathLike, open_store
from captionry.training.distributed import DistributedContext
from captionry.training.validation import decode_split
from captionry.utils.devices import select_device
from captionry.utils.errors import CaptionryError
from captionry.utils.events import Progress, ignore_event, with_log_forwarding
from captionry_jobs.extract import Extraction
from captionry_jobs.runtime.cluster import Cluster
from captionry_jobs.runtime.remote import call_on_worker, is_connected_to_cluster
from captionry_jobs.runtime.retrieval import RetrievalEvaluator
from captionry_jobs.runtime.storage_checks import require_shared
from captionry_jobs.score import score_captions

logger = logging.getLogger(__name__)


@with_log_forwarding
def evaluate(
    data: PathLike,
    model: Paths,
    *,
    split: str = "test",
    images: PathLike | None = None,
    reading: dict[str, Any] | None = None,
    encoder: Paths | None = None,
    decoding: dict[str, Any] | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    meteor: bool = True,
    details: bool = False,
    retrieval: bool = False,
    smoothing: int | None = None,
    store: PathLike | None = None,
    cluster: Cluster | None = None,
    progress: Progress = ignore_event,
) -> dict[str, Any]:
    """Caption `split` of `data` with `model`, and return the scores.

    The data set is read and split with the model's `data` settings, overridden by `reading`. Images that the model is
    trained on are excluded, unless `split` is "train". If `cluster` names a cluster, one of its workers decodes.

    The predictions are written to `output`, or else to the store. Only `overwrite` replaces an existing `output`.
    """
    cluster = cluster or Cluster()
    manifests = read_manifests(model, encoder)
    model_spec = ModelSpec.from_metadata(model, manifests)
    options = model_spec.resolve_options(decoding)
    recipe = manifests[0].recipe
    store_root = open_store(store)
    feature_patterns = ["features/*"] if retrieval else [f"features/{spec.key}" for spec in model_spec.encoders]
    with (
        lease_entries(store_root, "readings/*", f"predictions/{split}-*", *feature_patterns),
        cluster.on_demand() as connect,
    ):
        data_settings = [
            DataSettings.parse(manifest.recipe.data.model_dump() | (reading or {}), "Options") for manifest in manifests
        ]
        full_dataset = _read_common_dataset(data, data_settings, images, store_root)
        output_file = Location.from_uri(output) if output else None
        if output_file:
            input_files = _list_input_files(output_file, full_dataset, data_settings[0], model_spec)
            require_writable([output_file], overwrite, input_files)
        dataset = full_dataset.select_split(split)
        dataset.require_usable(recipe.data)
        if split != "train":
            dataset = _exclude_training_images(dataset, split, model, manifests)
        retrieval_evaluator = RetrievalEvaluator(recipe, progress) if retrieval else None

        feature_indices = []
        for encoder_spec in model_spec.encoders:
            extraction = Extraction(dataset, recipe.data, encoder_spec, store_root, progress)
            if extraction.pending:
                connect()
            extracted = extraction.run(cluster)
            dataset = extracted.dataset
            feature_indices.append(extracted.index)
        if cluster.target != "local":
            connect()
        retrieval_scorer = None
        if retrieval_evaluator:
            retrieval_scorer = retrieval_evaluator.build_scorers(dataset, [split], store_root, cluster)[split]

        examples = dataset.examples
        task = DecodeTask(model_spec, options, [index.build_reader(examples) for index in feature_indices])
        captions = _run_decode_task(task, split, store_root, progress)
        if output_file:
            require_writable([output_file], overwrite)  # it may have been created since the first check
        else:
            key = compute_cache_key([example.image for example in examples], captions)
            output_file = store_root / "predictions" / f"{split}-{key}.json"
        write_results(output_file, examples, captions)
        logger.info(f"Saved {len(captions):,} predictions in {output_file}")
        predictions = list(zip(examples, captions, strict=True))
        training_examples = full_dataset.split("train")
        return score_captions(predictions, training_examples, details or retrieval, meteor, smoothing, retrieval_scorer)


@dataclass(frozen=True)
class DecodeTask:
    """A picklable function that loads a model and returns one caption for each image of `sources`."""

    model_spec: ModelSpec
    options: CaptionOptions
    sources: Sequence[InputSource]  # one for each of `model_spec.encoders`

    def __call__(self, progress: Progress) -> list[str]:
        ensemble = self.model_spec.load()
        options = ensemble.resolve_options(self.options.model_dump())  # also checks that the weights support reranking
        dist_context = DistributedContext(select_device())
        decoder = ensemble.decoder.to(dist_context.device)
        source = _JoinedSource(ensemble, self.sources)
        token_ids = decode_split(decoder, source, options, options.max_length, dist_context, progress)
        return [ensemble.vocabulary.to_text(caption_ids) for caption_ids in token_ids]


@dataclass(frozen=True)
class _JoinedSource:
    """An `InputSource` that combines the features from each encoder of `ensemble`."""

    ensemble: Ensemble
    sources: Sequence[InputSource]

    def __len__(self) -> int:
        return len(self.sources[0])

    def read(self, indices: Sequence[int] | np.ndarray) -> Features:
        return self.ensemble.join_features([source.read(indices) for source in self.sources])


def _run_decode_task(task: DecodeTask, split: str, store: Location, progress: Progress) -> list[str]:
    if not is_connected_to_cluster():
        return task(progress)
    require_shared(store)
    with task.model_spec.stage_in_store(store) as staged_spec:
        return call_on_worker(replace(task, model_spec=staged_spec), progress, f"decoding split '{split}'")


def _read_common_dataset(
    data: PathLike, data_settings: list[DataSettings], images: PathLike | None, store: Location
) -> Dataset:
    """Read `data` with the first of `data_settings`. Raise if another would give different val or test splits."""
    dataset = read_dataset(data, data_settings[0], images, store)
    for settings in set(data_settings) - {data_settings[0]}:
        other_dataset = read_dataset(data, settings, images, store)
        if other_dataset.compute_fingerprint("val", "test") != dataset.compute_fingerprint("val", "test"):
            raise CaptionryError(
                "The `data` settings of these models produce different splits, so one model would be evaluated on its "
                "training images. Train them with the same `data` settings."
            )
    return dataset


def _list_input_files(
    output_file: Location, dataset: Dataset, settings: DataSettings, model_spec: ModelSpec
) -> Iterator[Location]:
    # Earlier predictions may be in the data or model directory. They are an input only if `data.format` is "jsonl".
    if is_results_file(output_file) and settings.format != "jsonl":
        yield dataset.source
    else:
        yield from list_model_spec_files(model_spec)
        yield from list_dataset_files(dataset)


def _exclude_training_images(dataset: Dataset, split: str, models: Paths, manifests: list[BundleManifest]) -> Dataset:
    records = [manifest.training_images for manifest in manifests]
    for model, record in zip(to_path_list(models), records, strict=True):
        if not record.is_complete:
            reason = "it, or a model that it was fine-tuned from, has no record of its training images"
            logger.info(f"Cannot check whether {model} is trained on these images: {reason}.")
    remaining = functools.reduce(operator.or_, records).exclude_from(dataset, split)
    for note in remaining.notes[len(dataset.notes) :]:
        logger.info(note)
    return remaining
