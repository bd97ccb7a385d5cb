"""Captioning files, directories and glob patterns: small jobs in this process, and large ones on Ray Data."""

import contextlib
import itertools
import json
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from captionry.config.sections import CaptionOptions
from captionry.data import Example, ExampleTable
from captionry.data.columns import TEXT, iterate_values
from captionry.data.digests import read_verified
from captionry.inference.batch.inputs import identify_listed_images, list_images, open_path
from captionry.inference.batch.outputs import OutputFile, Row
from captionry.inference.batch.sidecars import Sidecars
from captionry.inference.captioner import Candidate, Captioner
from captionry.inference.ensemble import Ensemble, Paths, to_path_list
from captionry.inference.input_files import list_model_spec_files
from captionry.inference.model_spec import ModelSpec
from captionry.models.confidence import MIN_CALIBRATION_IMAGES
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.leases import lease_entries
from captionry.storage.overwrite import require_writable
from captionry.storage.paths import Location, PathLike, open_store
from captionry.storage.result_cache import ResultCache
from captionry.utils.errors import CaptionryError, ImageError
from captionry.utils.events import Progress, ProgressEvent, ignore_event, with_log_forwarding
from captionry.utils.formatting import format_count
from captionry_jobs.runtime.cluster import Cluster
from captionry_jobs.runtime.map_shards import ShardTask, map_shards

logger = logging.getLogger(__name__)

# Results computed in this process are cached in batches of this size. A job of at most one batch uses no store.
_CACHE_BATCH_SIZE = 64
_MAX_IN_PROCESS_IMAGES = 2000
_PROGRESS_INTERVAL_IMAGES = 8
_NOT_CALIBRATED_MESSAGE = (
    "The confidence is empty, because this model is not calibrated. `run` calibrates one model at a time, "
    f"on a val split of at least {MIN_CALIBRATION_IMAGES} images."
)

_Sink = Sidecars | OutputFile | Callable[[Row], object]


class CaptionCounts(NamedTuple):
    captions: int
    errors: int
    existing: int  # images that already have a caption file


@with_log_forwarding
def caption_files(
    paths: Paths,
    model: Paths,
    output: PathLike | Callable[[Row], object] | None = None,
    *,
    sidecars: bool = False,
    scores: bool = False,
    overwrite: bool = False,
    encoder: Paths | None = None,
    decoding: dict[str, Any] | None = None,
    store: PathLike | None = None,
    cluster: Cluster | None = None,
    progress: Progress = ignore_event,
) -> CaptionCounts:
    """Caption the images at `paths`, and write one row per image, in order.

    The rows go to the file or function `output`, or with `sidecars` to a text file next to each image. With `scores`,
    a row also has the `log_probability` and the `confidence` of its caption.
    """
    cluster = cluster or Cluster()
    sink = _build_sink(output, sidecars, scores, overwrite)
    listed_images = list_images([os.fspath(path) for path in to_path_list(paths)])
    ensemble = None
    if _requires_store(listed_images, cluster):
        model_spec = ModelSpec.read(model, encoder)
    else:
        # This process captions every image. Loading the model now reads and hashes its weights only once.
        ensemble = Ensemble.load(model, encoder)
        model_spec = ModelSpec.from_metadata(model, ensemble.bundles)

    image_files = map(open_path, listed_images.iterate_column("path"))
    input_files = itertools.chain(list_model_spec_files(model_spec), image_files)
    if isinstance(sink, OutputFile):
        require_writable([sink.file], overwrite, input_files)
    images = sink.select_images(listed_images, input_files) if isinstance(sink, Sidecars) else listed_images
    if scores and not model_spec.has_confidence:
        logger.info(_NOT_CALIBRATED_MESSAGE)
    task = CaptionShard(model_spec, model_spec.resolve_options(decoding), scores)
    error_count = 0

    def iterate_rows(results: Iterable[str | ImageError]) -> Iterator[Row]:
        nonlocal error_count
        for image, result in zip(images.iterate_column("image"), results, strict=True):
            if isinstance(result, ImageError):
                error_count += 1
                logger.info(f"Cannot use {image}: {result}.")
                yield {"image": image, "error": str(result)}
            elif scores:
                yield {"image": image} | json.loads(result)
            else:
                yield {"image": image, "caption": result}

    with contextlib.ExitStack() as stack:
        store_root = None
        if _requires_store(images, cluster):
            store_root = open_store(store)
            cache_key = task.compute_cache_key()
            stack.enter_context(lease_entries(store_root, "readings/*", f"captions/{cache_key}"))
            task.cache = ResultCache(store_root, "captions", cache_key)
        results = _iterate_results(task, ensemble, images, store_root, cluster, progress)
        stack.callback(results.close)
        if isinstance(sink, Sidecars | OutputFile):
            sink.write(iterate_rows(results))
        else:
            for row in iterate_rows(results):
                sink(row)
    return CaptionCounts(len(images) - error_count, error_count, len(listed_images) - len(images))


class CaptionShard(ShardTask):
    """Captions images and caches the results. It holds no weights until it is started, so it can be pickled."""

    task = "Captioning"

    def __init__(
        self, model_spec: ModelSpec, options: CaptionOptions, scores: bool = False, cache: ResultCache | None = None
    ) -> None:
        """With `scores`, each result is a `Candidate` as JSON instead of a caption."""
        self.model_spec = model_spec
        self.options = options
        self.scores = scores
        self.cache = cache
        self.loads = ", ".join(spec.name for spec in model_spec.encoders)

    def compute_cache_key(self) -> str:
        key = compute_cache_key(self.model_spec.version, self.options)
        if self.scores:  # the version does not cover the confidence model
            return compute_cache_key(key, self.model_spec.read_confidence_coefficients())
        return key

    def start(self, ensemble: Ensemble | None = None) -> None:
        """Load the encoders, and the model unless the caller passes it as `ensemble`."""
        self._captioner = Captioner(ensemble or self.model_spec.load())

    def __call__(self, images: list[Example], report_done: Callable[[int], None]) -> dict[str, str]:
        failures = {}
        results = self.iterate_results(images, len(images))
        for done_count, (image, result) in enumerate(zip(images, results, strict=True), 1):
            if isinstance(result, ImageError):
                failures[image.path] = str(result)
            if done_count % _PROGRESS_INTERVAL_IMAGES == 0:
                report_done(_PROGRESS_INTERVAL_IMAGES)
        report_done(len(images) % _PROGRESS_INTERVAL_IMAGES)
        return failures

    def iterate_results(self, images: Sequence[Example], cache_batch_size: int) -> Generator[str | ImageError]:
        """Yield the result of each image. Closing the generator caches the last, partial batch."""
        candidates = self._captioner.stream_scored(read_verified(images, open_path), **self.options.model_dump())
        results = map(self._serialize_result, candidates)
        unsaved_results: dict[str, str] = {}
        try:
            for image, result in zip(images, results, strict=True):
                if self.cache and image.fingerprint and isinstance(result, str):
                    unsaved_results[image.fingerprint] = result
                    if len(unsaved_results) == cache_batch_size:
                        self.cache.write(unsaved_results)
                        unsaved_results = {}
                yield result
        finally:
            if self.cache:
                self.cache.write(unsaved_results)

    def _serialize_result(self, result: Candidate | ImageError) -> str | ImageError:
        if isinstance(result, ImageError):
            return result
        return json.dumps(result._asdict()) if self.scores else result.caption


def _build_sink(
    output: PathLike | Callable[[Row], object] | None, sidecars: bool, scores: bool, overwrite: bool
) -> _Sink:
    if scores and sidecars:
        raise CaptionryError("A sidecar file holds only the caption. Use --scores with --output, or print the rows.")
    if sidecars == (output is not None):
        raise CaptionryError(f"Expected exactly one of --output and --sidecars; got {'both' if sidecars else 'none'}.")
    if output is None:
        return Sidecars(overwrite)
    return output if callable(output) else OutputFile(output, overwrite, scores)


def _requires_store(images: ExampleTable, cluster: Cluster) -> bool:
    return len(images) > _CACHE_BATCH_SIZE or bool(cluster.address)


def _iterate_results(
    task: CaptionShard,
    ensemble: Ensemble | None,
    images: ExampleTable,
    store: Location | None,
    cluster: Cluster,
    progress: Progress,
) -> Generator[str | ImageError]:
    """Yield the result of each image, in order: from the cache, from Ray's actors, or computed in this process."""
    cached_results = pa.nulls(len(images), TEXT)
    failures: dict[str, str] = {}
    if store and task.cache:
        images = identify_listed_images(images, store)
        cached_results = task.cache.find(images.column("fingerprint"))
        cached_count = len(cached_results) - cached_results.null_count
        if cached_count:
            logger.info(f"The captions of {format_count(cached_count, 'image')} are in the store")
        pending = _select_uncached(images, cached_results)
        existing = pending[~pending.is_in("fingerprint", [""])]
        if len(existing) > (0 if cluster.address else _MAX_IN_PROCESS_IMAGES):
            failures = _caption_on_cluster(task, pending, store, open_path(existing[0].path), cluster, progress)
            cached_results = task.cache.find(images.column("fingerprint"))

    pending = _select_uncached(images, cached_results)
    pending = pending[~pending.is_in("path", failures)]
    if pending:
        logger.info(f"Loading {task.loads}")
        task.start(ensemble)
        progress(ProgressEvent(task.task, 0, len(pending)))
    done_count = 0
    with contextlib.closing(task.iterate_results(pending, _CACHE_BATCH_SIZE)) as computed_results:
        for path, cached_result in zip(images.iterate_column("path"), iterate_values(cached_results), strict=True):
            if cached_result is not None:
                yield cached_result
            elif path in failures:
                yield ImageError(failures[path])
            else:
                result = next(computed_results)
                done_count += 1
                progress(ProgressEvent(task.task, done_count, len(pending)))
                yield result


def _caption_on_cluster(
    task: CaptionShard, images: ExampleTable, store: Location, sample: Location, cluster: Cluster, progress: Progress
) -> dict[str, str]:
    """Cache the result of each image, and return the error message for each path that failed."""
    for spec in task.model_spec.encoders:
        spec.fetch_directory()  # a missing encoder fails once here, instead of in each actor
    with task.model_spec.stage_in_store(store) as staged_spec, cluster.connect():
        staged_task = CaptionShard(staged_spec, task.options, task.scores, task.cache)
        return map_shards(staged_task, images, store, sample, progress)


def _select_uncached(images: ExampleTable, cached_results: pa.Array) -> ExampleTable:
    return images[cached_results.is_null().to_numpy(zero_copy_only=False)]
