"""Feature extraction on Ray Data."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from captionry.config.sections import DataSettings
from captionry.data import Dataset, Example, ExampleTable, read_dataset
from captionry.data.check import find_unreadable_images
from captionry.data.digests import read_verified
from captionry.encoders.encoder import Encoder
from captionry.encoders.features import Features
from captionry.encoders.spec import EncoderSpec, resolve_encoder
from captionry.features.store import FeatureIndex, FeatureStore
from captionry.images import archives
from captionry.images.preprocessing import View
from captionry.recipe import Recipe, load_recipe
from captionry.storage.leases import lease_entries
from captionry.storage.paths import Location, PathLike, open_store
from captionry.utils.devices import select_device
from captionry.utils.events import Progress, ignore_event, with_log_forwarding
from captionry.utils.formatting import format_count, format_truncated_list
from captionry_jobs.runtime.cluster import Cluster
from captionry_jobs.runtime.map_shards import ShardTask, map_shards

logger = logging.getLogger(__name__)

# Before extraction, the driver decodes about this many new images, evenly spaced. The workers check the others.
_MAX_PRECHECKED_IMAGES = 10_000
# The sample is made of blocks of consecutive images, because reading one Parquet row reads its whole row group.
_PRECHECK_BLOCK_SIZE = 100


@dataclass(frozen=True)
class ExtractionResult:
    dataset: Dataset  # without the unusable images
    index: FeatureIndex
    computed: int  # the number of images for which at least one view was encoded


class Extraction:
    """The constructor finds the images that the store lacks, and checks a sample of them. `run` encodes them."""

    def __init__(
        self,
        dataset: Dataset,
        settings: DataSettings,
        encoder: EncoderSpec,
        store: Location,
        progress: Progress,
        views: int = 1,
    ) -> None:
        self._settings = settings
        self._progress = progress
        self._store = store
        self._feature_store = FeatureStore(store, encoder)
        self._index = self._feature_store.read_index()
        sample = _select_precheck_sample(self._index.select_missing(dataset.examples))
        self.dataset = dataset.drop_images(find_unreadable_images(sample, dataset.image_root, progress))
        self.dataset.require_usable(settings)
        self.pending = self._index.select_missing(self.dataset.with_views(views))
        _log_skipped_images(self.dataset)

    def run(self, cluster: Cluster) -> ExtractionResult:
        """Encode the `pending` images. This connects to `cluster` only if there are any."""
        if not self.pending:
            logger.info(f"The features of all {len(self.dataset.examples):,} images are in the store")
            return ExtractionResult(self.dataset, self._index, 0)
        self._feature_store.encoder.fetch_directory()  # a missing encoder fails once here, instead of in each actor
        image_root = self.dataset.image_root
        task = EncodeShard(self._feature_store, image_root)
        sample_file = archives.get_container_file(image_root.with_path(self.pending[0].path))
        with cluster.connect():
            failures = map_shards(task, self.pending, self._store, sample_file, self._progress)
        dataset = self.dataset.drop_images(failures)
        dataset.require_usable(self._settings)
        if failures:
            _log_skipped_images(dataset)
        computed_count = len(self.pending.column("path").unique()) - len(failures)
        return ExtractionResult(dataset, self._feature_store.read_index(), computed_count)


def _select_precheck_sample(examples: ExampleTable) -> ExampleTable:
    block_stride = max(1, math.ceil(len(examples) / _MAX_PRECHECKED_IMAGES))
    block_indices = np.arange(len(examples)) // _PRECHECK_BLOCK_SIZE
    return examples[examples.argsort_by("path")[block_indices % block_stride == 0]]


def _log_skipped_images(dataset: Dataset) -> None:
    unusable = dataset.describe_unusable_images()
    if unusable:
        logger.info(f"Skipping {format_count(len(unusable), 'image')}: {format_truncated_list(unusable, 3)}")


class EncodeShard(ShardTask):
    """Encodes images, and writes their features to the store as one shard."""

    task = "Extracting features"

    def __init__(self, feature_store: FeatureStore, image_root: Location) -> None:
        self._feature_store = feature_store
        self._image_root = image_root
        self.loads = feature_store.encoder.name

    def start(self) -> None:
        self._encoder = Encoder(self._feature_store.encoder, select_device())

    def __call__(self, images: list[Example], report_done: Callable[[int], None]) -> dict[str, str]:
        contents = read_verified(images, self._image_root.with_path)
        sources = (View(content, image.crop) for content, image in zip(contents, images, strict=True))
        chunks = self._encoder.encode_all(sources, self._encoder.batch_size, torch.get_num_threads())
        errors = []
        feature_chunks = []
        for chunk_errors, features in chunks:
            errors += chunk_errors
            if features:
                feature_chunks.append(features)
            report_done(len(chunk_errors))
        encoded_images = [image for image, error in zip(images, errors, strict=True) if error is None]
        if encoded_images:
            fingerprints = [image.fingerprint for image in encoded_images]
            paths = [image.path for image in encoded_images]
            self._feature_store.write(fingerprints, paths, Features.concatenate(feature_chunks))
        return {image.path: str(error) for image, error in zip(images, errors, strict=True) if error}


@with_log_forwarding
def extract(
    data: PathLike,
    *,
    recipe: Recipe | None = None,
    images: PathLike | None = None,
    store: PathLike | None = None,
    cluster: Cluster | None = None,
    progress: Progress = ignore_event,
) -> ExtractionResult:
    """Write the features of a data set to the store. Only new and changed images are encoded."""
    recipe = recipe or load_recipe()
    logger.info(f"Reading {Location.from_uri(data)}")
    store_root = open_store(store)
    with lease_entries(store_root, "readings/*") as lease:
        dataset = read_dataset(data, recipe.data, images, store_root)
        dataset.require_usable(recipe.data)
        for note in dataset.notes:
            logger.info(note)
        encoder = resolve_encoder(recipe.encoder)
        lease.add_patterns(f"features/{encoder.key}")
        extraction = Extraction(dataset, recipe.data, encoder, store_root, progress, recipe.encoder.views)
        return extraction.run(cluster or Cluster())
