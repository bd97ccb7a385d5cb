"""The `run` job: every stage from a data set to a bundle and its report."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from captionry.data import Dataset
from captionry.data.dataset import ImageKey
from captionry.data.training_images import TrainingImages
from captionry.encoders.spec import EncoderSpec, resolve_encoder
from captionry.features.store import FeatureIndex
from captionry.inference.input_files import list_encoder_files, list_model_files
from captionry.inference.retrieval import Retrieval
from captionry.pipeline.plan import TrainingPlan, get_max_workers, list_used_splits
from captionry.pipeline.preparation import prepare_training_data
from captionry.pipeline.text_resources import TextResources
from captionry.recipe import Recipe, load_recipe
from captionry.report.builder import build_report, select_gallery_captions
from captionry.report.gallery import (
    AttentionOverlays,
    compute_attention_overlays,
    get_gallery_captions,
    render_thumbnails,
)
from captionry.report.page import render_page
from captionry.report.schema import SearchSummary
from captionry.storage.cache_keys import compute_cache_key, get_key_fields
from captionry.storage.leases import StoreLease, lease_entries
from captionry.storage.paths import Location, PathLike, open_store
from captionry.text.lexicon import describe_lexicon
from captionry.training.callbacks import TrainerCallback
from captionry.training.sampler import count_steps_per_epoch
from captionry.utils.events import Progress, ignore_event, with_log_forwarding
from captionry.utils.formatting import format_count
from captionry_jobs.extract import Extraction
from captionry_jobs.outputs.migration import migrate_output_key
from captionry_jobs.outputs.run_directory import (
    PREDICTIONS_DIRECTORY,
    REPORT_FILES,
    TENSORBOARD_DIRECTORY,
    RunDirectory,
)
from captionry_jobs.outputs.tensorboard import TensorBoardCallback
from captionry_jobs.runtime.cluster import Cluster
from captionry_jobs.runtime.remote import call_on_worker, is_connected_to_cluster
from captionry_jobs.runtime.resources import Placement, Resources
from captionry_jobs.runtime.retrieval import RetrievalEvaluator

logger = logging.getLogger(__name__)

_MIN_RECOMMENDED_STEPS = 200
_SETTINGS_WITHOUT_EFFECT = {"workers", "checkpoint_seconds", "evaluation"}
_SETTINGS_HASHED_BY_CONTENT = {"init", "encoder", "data"}


@with_log_forwarding
def run(
    data: PathLike,
    out: PathLike,
    *,
    recipe: Recipe | None = None,
    images: PathLike | None = None,
    store: PathLike | None = None,
    overwrite: bool = False,
    config_files: Sequence[PathLike] = (),
    cluster: Cluster | None = None,
    progress: Progress = ignore_event,
) -> dict[str, Any]:
    """Write a bundle and a report to `out`, and return the report. Stages in the store are not recomputed.

    `config_files` are the files that `recipe` was read from. Like the other inputs, they are never replaced.
    """
    start_time = time.monotonic()
    cluster = cluster or Cluster()
    with lease_entries(open_store(store), "readings/*", "scratch/*") as lease:
        job = Run.prepare(data, images, recipe or load_recipe(), store, progress)
        key = migrate_output_key(out, job.compute_key, job.dataset, job.store)
        with RunDirectory.claim(out, key, overwrite, job.list_inputs(config_files), job.dataset) as directory:
            directory.require_unowned_writable(job.list_outputs())
            with open_tensorboard(directory) as tensorboard:
                with cluster.on_demand() as connect:
                    plan, retrievals = job.compute(cluster, connect, progress, tensorboard, lease)
                for phase, stage in plan.phases.items():
                    if not directory.has_curves(phase):
                        tensorboard.add_history(phase, stage.read_result()["history"])
            return job.publish(plan, retrievals, directory, start_time)


def open_tensorboard(directory: RunDirectory) -> contextlib.closing[TensorBoardCallback]:
    """Return a context manager for the callback that writes TensorBoard logs to `directory`."""
    if directory.live_directory is not directory.location:
        logger.info(
            f"The results in {directory.location} stay until the new ones in {directory.live_directory} are complete"
        )
    return contextlib.closing(TensorBoardCallback(directory.live_directory / TENSORBOARD_DIRECTORY))


class Run:
    """One recipe on one data set. The constructor validates both, so invalid input fails before feature extraction."""

    def __init__(self, recipe: Recipe, dataset: Dataset, store: Location, progress: Progress) -> None:
        self.recipe = recipe
        self.dataset = dataset
        self.store = store
        self._validate_dataset()
        self.text_resources = TextResources.build(recipe, dataset)
        self.encoder = resolve_encoder(recipe.encoder)
        if self.text_resources.initial_checkpoint:
            self.text_resources.initial_checkpoint.validate_encoder(self.encoder)
        self._exclude_training_images()
        self.retrieval_evaluator = RetrievalEvaluator(recipe, progress) if recipe.evaluation.retrieval else None
        self._worker_overlays: dict[int, AttentionOverlays] | None = None  # set by `compute` on a cluster

    @classmethod
    def prepare(
        cls,
        data: PathLike,
        images: PathLike | None,
        recipe: Recipe,
        store: PathLike | None,
        progress: Progress,
        is_search: bool = False,
    ) -> Run:
        """Read the data set, adapt `recipe` to it, and log what was read."""
        logger.info(f"Reading {Location.from_uri(data)}")
        store_location = open_store(store)
        recipe, dataset = prepare_training_data(data, recipe, images, store_location, is_search)
        job = cls(recipe, dataset, store_location, progress)
        for note in [*job.dataset.notes, describe_lexicon(job.text_resources.lexicon.summary)]:
            logger.info(note)
        step_count = recipe.mle.epochs * count_steps_per_epoch(len(dataset.split("train")), recipe.mle.batch_size)
        if step_count < _MIN_RECOMMENDED_STEPS and not recipe.init:
            logger.info(
                f"MLE will take only {format_count(step_count, 'step')}. "
                "Raise mle.epochs or lower mle.batch_size to learn more."
            )
        return job

    def compute_key(self, column: ImageKey = "digest") -> str:
        """Return a key that is equal for runs that produce the same model. `column` identifies the images."""
        settings = get_key_fields(self.recipe, exclude=_SETTINGS_WITHOUT_EFFECT | _SETTINGS_HASHED_BY_CONTENT)
        data_key = self.dataset.compute_fingerprint("train", "val", column=column)
        return compute_cache_key(
            settings,
            self.text_resources.initial_weights_checksum,
            self.encoder.key,
            self.recipe.encoder.views,
            data_key,
        )

    def list_inputs(self, config_files: Sequence[PathLike]) -> Iterator[Location]:
        """Yield the files that the user named, and those of the model and the encoder that they named."""
        for file in map(Location.from_uri, config_files):
            # A bundle's recipe may be used to repeat its run, which writes the same settings back.
            if file.name != "recipe.yaml" or load_recipe(file.path).model_dump() != self.recipe.model_dump():
                yield file
        if self.recipe.init:
            yield from list_model_files(self.recipe.init)
        if self.recipe.text.glove:
            yield Location.from_uri(self.recipe.text.glove)
        yield from list_encoder_files(self.encoder)
        yield self.dataset.source

    def list_outputs(self) -> list[str]:
        """Return the output paths that are known before training. `RunDirectory.publish` checks the others."""
        return [*REPORT_FILES, *(f"{PREDICTIONS_DIRECTORY}/{split}.json" for split in self._list_scored_splits())]

    def plan_workers(self) -> Placement:
        """Return the training workers for the connected Ray, or raise `CaptionryError` if they cannot fit."""
        return Resources.from_cluster().plan_training(self.recipe.workers, self._get_max_workers())

    def extract(self, cluster: Cluster, connect: Callable[[], None], progress: Progress) -> FeatureIndex:
        """Extract the features that the store lacks. Unreadable images are removed from `self.dataset`."""
        recipe = self.recipe
        image_count = len(self.dataset.examples)
        extraction = Extraction(self.dataset, recipe.data, self.encoder, self.store, progress, recipe.encoder.views)
        self.dataset = extraction.dataset
        if extraction.pending:
            connect()
            self.plan_workers()  # An impossible `workers` setting must fail before extraction.
        result = extraction.run(cluster)
        self.dataset = result.dataset
        if len(self.dataset.examples) < image_count:
            self._validate_dataset()
            self.text_resources = TextResources.build(recipe, self.dataset)
        return result.index

    def build_plan(self, index: FeatureIndex) -> TrainingPlan:
        return TrainingPlan(self.recipe, self.dataset, self.text_resources, index, self.store)

    def compute(
        self,
        cluster: Cluster,
        connect: Callable[[], None],
        progress: Progress,
        callback: TrainerCallback,
        lease: StoreLease,
    ) -> tuple[TrainingPlan, dict[str, Retrieval]]:
        """Compute every missing stage. Return the plan, and the retrieval scorers by split if the recipe uses them."""
        lease.add_patterns("features/*" if self.retrieval_evaluator else f"features/{self.encoder.key}")
        plan = self.build_plan(self.extract(cluster, connect, progress))
        stages = [stage for member in plan.members for stage in (member.phases | member.auxiliary_stages).values()]
        # The keys of the prediction stages depend on the outcome of training.
        lease.add_patterns("stages/predictions-*", "stages/confidence-*", *(f"stages/{stage.key}" for stage in stages))
        if plan.is_done():
            logger.info("Every phase is in the store")
        else:
            connect()
            from captionry_jobs.runtime.train import train

            train(plan, self.plan_workers, progress, callback)
        if self.encoder.grid > 1 and is_connected_to_cluster():
            # The connection may be closed before `publish`, which needs the result.
            captions = select_gallery_captions(plan, self.dataset)
            task = functools.partial(_compute_overlays_from_plan, plan, self.encoder, captions)
            self._worker_overlays = call_on_worker(task, progress, "computing attention maps")
        if self.retrieval_evaluator is None:
            return plan, {}
        return plan, self.retrieval_evaluator.build_scorers(
            self.dataset, self._list_scored_splits(), self.store, cluster
        )

    def publish(
        self,
        plan: TrainingPlan,
        retrievals: dict[str, Retrieval],
        directory: RunDirectory,
        start_time: float,
        search: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Score the finished `plan`, commit all results to `directory`, and return the content of report.json.

        `start_time` is the command's start on the `time.monotonic` clock. `search` is the summary of a search.
        """
        report = build_report(plan, self.dataset, self.encoder, directory.start_staging(), retrievals)
        if search:
            report = report.model_copy(update={"search": SearchSummary.model_validate(search)})
        bundle = plan.build_bundle(self.encoder, report.scores)
        overlays = self._worker_overlays
        if overlays is None:
            captions = get_gallery_captions(report, self.dataset)
            overlays = compute_attention_overlays(bundle, plan.splits["val"].features, captions)
        page = render_page(report, render_thumbnails(report, self.dataset, self.encoder, overlays))
        report = report.model_copy(update={"seconds": time.monotonic() - start_time})
        directory.publish(bundle, report, page)
        return report.to_dict()

    def _exclude_training_images(self) -> None:
        """Remove from the scored splits the images that this run, or the run of its initial model, trains on.

        Copies of this run's training images stay in a validation split that the data defines, because the keys of
        trained stages hash that split. `inspect` reports them.
        """
        training_images = TrainingImages.from_examples(self.dataset.split("train"))
        if self.text_resources.initial_checkpoint:
            inherited_images = self.text_resources.initial_checkpoint.bundle.training_images
            self.dataset = inherited_images.exclude_from(self.dataset, "val")
            training_images |= inherited_images
        if self.recipe.evaluation.test:
            self.dataset = training_images.exclude_from(self.dataset, "test")

    def _validate_dataset(self) -> None:
        """Raise `CaptionryError` if a split is empty, or if `recipe.workers` exceeds the smallest batch."""
        self._get_max_workers()

    def _get_max_workers(self) -> int:
        self.dataset.require_splits(*list_used_splits(self.recipe))
        return get_max_workers(self.recipe, len(self.dataset.split("train")))

    def _list_scored_splits(self) -> list[str]:
        return [split for split in list_used_splits(self.recipe) if split != "train"]


def _compute_overlays_from_plan(
    plan: TrainingPlan, encoder: EncoderSpec, captions: dict[int, str], _progress: Progress
) -> dict[int, AttentionOverlays]:
    """Load the selected model from the store, and compute the attention maps of the validation `captions`."""
    return compute_attention_overlays(plan.build_bundle(encoder, {}), plan.splits["val"].features, captions)
