"""Caption-to-image retrieval metrics from a SigLIP model. Its image features are cached in the store."""

import functools
from dataclasses import replace

from torch import Tensor

from captionry.config.sections import EncoderSettings
from captionry.data import Dataset
from captionry.encoders.spec import resolve_encoder
from captionry.encoders.text_encoder import TextEncoder
from captionry.features.input_sources import InputSource
from captionry.features.store import FeatureIndex
from captionry.inference.retrieval import Retrieval
from captionry.recipe import Recipe
from captionry.storage.paths import Location
from captionry.utils.devices import select_device
from captionry.utils.errors import CaptionryError
from captionry.utils.events import Progress
from captionry_jobs.extract import Extraction
from captionry_jobs.runtime.cluster import Cluster
from captionry_jobs.runtime.remote import call_on_worker


class RetrievalEvaluator:
    """Builds retrieval scorers. The constructor resolves the model, so that an invalid name fails before training."""

    def __init__(self, recipe: Recipe, progress: Progress) -> None:
        model_name = recipe.evaluation.retrieval_model
        self._data_settings = recipe.data
        self._progress = progress
        self._text_tower = TextEncoder.resolve(model_name, None, "evaluation.retrieval_model")
        self._image_tower = resolve_encoder(EncoderSettings(name=model_name, revision=self._text_tower.revision))
        if self._image_tower.family != "siglip":
            raise CaptionryError(f"evaluation.retrieval_model must be a SigLIP model; got {model_name}.")

    def build_scorers(
        self, dataset: Dataset, splits: list[str], store: Location, cluster: Cluster
    ) -> dict[str, Retrieval]:
        """Return a scorer for each of `splits`, for use on the driver."""
        index = self._extract_features(dataset, splits, store, cluster)
        return {
            split: _ClusterRetrieval(
                self._text_tower, index.build_reader(dataset.split(split)), self._progress, cluster
            )
            for split in splits
        }

    def build_trial_scorer(self, dataset: Dataset, store: Location, cluster: Cluster) -> Retrieval:
        """Return a scorer of the validation split that runs in the trial's actor.

        It cannot use a worker, because the trials' training workers reserve all of the cluster's devices.
        """
        index = self._extract_features(dataset, ["val"], store, cluster)
        return Retrieval(self._text_tower, index.build_reader(dataset.split("val")))

    def _extract_features(self, dataset: Dataset, splits: list[str], store: Location, cluster: Cluster) -> FeatureIndex:
        subset = replace(dataset, examples=dataset.examples[dataset.examples.is_in("split", splits)], skipped=[])
        # The captioning encoder has read these images already, so any failure is an error.
        data_settings = self._data_settings.model_copy(update={"max_unusable_share": 0})
        return Extraction(subset, data_settings, self._image_tower, store, self._progress).run(cluster).index


class _ClusterRetrieval(Retrieval):
    """Runs the text tower on a worker of `cluster`, and in this process if the job is local."""

    def __init__(self, text_tower: TextEncoder, features: InputSource, progress: Progress, cluster: Cluster) -> None:
        super().__init__(text_tower, features, progress)
        self._encode_captions = functools.partial(_encode_captions, text_tower)
        self._driver_progress = progress
        self._cluster = cluster

    def encode(self, captions: list[str]) -> Tensor:
        with self._cluster.on_demand() as connect:
            if self._cluster.target != "local":
                connect()  # a job disconnects before it builds its report
            encode_captions = functools.partial(self._encode_captions, captions)
            return call_on_worker(encode_captions, self._driver_progress, "encoding captions")


def _encode_captions(text_tower: TextEncoder, captions: list[str], progress: Progress) -> Tensor:
    return text_tower.encode(captions, select_device(), progress)
