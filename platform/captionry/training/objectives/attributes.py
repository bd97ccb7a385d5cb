"""The objective of the attribute head, which predicts the frequent content words in an image's captions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from captionry.config.sections import AttributeSettings
from captionry.encoders.features import Features
from captionry.models.text_guided.index import AttributeHead
from captionry.text.english import FUNCTION_WORDS
from captionry.text.tokenizer import tokenize
from captionry.text.vocabulary import Vocabulary
from captionry.training.corpus import TrainingSplit
from captionry.training.objectives.base import LossOutput, Objective, TrainingContext, ValidationResult
from captionry.training.optimizer import ScheduledOptimizer
from captionry.training.sampler import Batch, iterate_eval_batches
from captionry.utils.devices import move_to_device

_UNUSED_ATTRIBUTE_ID = -1  # matches no token


class AttributeInputs(NamedTuple):
    features: Features
    targets: Tensor  # [images, attributes], 0 or 1
    global_image_count: int


class AttributeObjective(Objective[AttributeInputs]):
    phase = "attributes"
    title = "Attributes"
    selection_metric = "mAP"

    model: AttributeHead

    def __init__(
        self,
        head: AttributeHead,
        vocabulary: Vocabulary,
        settings: AttributeSettings,
        training_context: TrainingContext,
    ) -> None:
        self.model = head
        self.settings = settings
        self.optimizers = [ScheduledOptimizer(head, settings, training_context.dist_context)]
        self._training_context = training_context
        self._attribute_ids = _select_attribute_ids(vocabulary, head.output.out_features)

    def prepare_batch(self, batch: Batch) -> AttributeInputs:
        targets = self._build_targets(self._training_context.train, batch.images[batch.local_slice])
        device = self._training_context.dist_context.device
        return AttributeInputs(batch.features, move_to_device(targets, device), len(batch.images))

    def compute_loss(self, inputs: AttributeInputs) -> LossOutput:
        logits = self.model(inputs.features)
        loss_sum = functional.binary_cross_entropy_with_logits(logits, inputs.targets, reduction="sum")
        loss = loss_sum / inputs.global_image_count
        return LossOutput(loss, {"loss": loss})

    @torch.no_grad()
    def validate(self) -> ValidationResult:
        split = self._training_context.val
        dist_context = self._training_context.dist_context
        self.model.eval()
        local_batches = [
            (self.model(features).cpu(), self._build_targets(split, image_indices))
            for image_indices, features in iterate_eval_batches(split.features, dist_context)
        ]
        logits, targets = map(torch.cat, zip(*dist_context.all_gather_list(local_batches), strict=True))
        return ValidationResult({"mAP": compute_mean_average_precision(logits, targets)})

    def _build_targets(self, split: TrainingSplit, image_indices: np.ndarray) -> Tensor:
        """Return whether each attribute occurs in any caption of each image, as floats [images, attributes]."""
        token_ids = split.captions.get_padded_batch(image_indices).flatten(1)
        return (token_ids[..., None] == self._attribute_ids).any(1).float()


def compute_mean_average_precision(scores: Tensor, targets: Tensor) -> float:
    """Return the mAP of `scores` [images, attributes], over the attributes that have a positive in `targets`."""
    hits = targets.gather(0, scores.argsort(0, descending=True))[:, targets.any(0)]
    precisions = hits.cumsum(0) / torch.arange(1, len(hits) + 1)[:, None]
    average_precisions = (precisions * hits).sum(0) / hits.sum(0)
    return float(average_precisions.mean().nan_to_num())


def _select_attribute_ids(vocabulary: Vocabulary, attribute_count: int) -> Tensor:
    """Return the ids [attribute_count] of the first content words. A small vocabulary leaves some outputs unused."""
    content_ids = [
        token_id
        for token_id in vocabulary.get_ids_by_token().values()
        if not FUNCTION_WORDS.issuperset(tokenize(vocabulary.to_text([token_id])))
    ]
    padded_ids = content_ids + [_UNUSED_ATTRIBUTE_ID] * attribute_count
    return torch.tensor(padded_ids[:attribute_count])
