"""Calibration of a model's confidence on the validation split. Decoding is distributed over the workers."""

import numpy as np
import torch

from captionry.config.sections import DecodingSettings
from captionry.decoding import decode_candidates
from captionry.metrics.auc import compute_auc
from captionry.metrics.token_scores import CiderD
from captionry.models.base import Decoder
from captionry.models.confidence import LOW_QUALITY_QUANTILE, ConfidenceModel
from captionry.text.vocabulary import mask_end_token
from captionry.text.word_level import WordLevelCaptions
from captionry.training.corpus import TrainingSplit
from captionry.training.distributed import DistributedContext
from captionry.training.sampler import iterate_eval_batches


def calibrate_confidence(
    decoder: Decoder,
    split: TrainingSplit,
    decoding: DecodingSettings,
    max_length: int,
    dist_context: DistributedContext,
) -> tuple[ConfidenceModel, float | None]:
    """Return the fitted model and its leave-one-out AUC, which is None if no caption exceeds the lower quartile."""
    decoder.eval()
    word_level = WordLevelCaptions(split.captions)
    cider = CiderD(map(mask_end_token, word_level.references.iterate_batches()))
    local_batches = []
    for image_indices, features in iterate_eval_batches(split.features, dist_context):
        token_ids, log_probabilities = decode_candidates(decoder, features, decoding, max_length, 1)
        word_ids = word_level.convert_to_words(token_ids)
        scores = cider(mask_end_token(word_ids), mask_end_token(word_level.references.get_padded_batch(image_indices)))
        columns = (features.pooled, token_ids[:, 0], log_probabilities[:, 0], scores[:, 0])
        local_batches.append([column.cpu().clone() for column in columns])
    batches = dist_context.all_gather_list(local_batches)
    pooled, token_ids, log_probabilities, scores = map(torch.cat, zip(*batches, strict=True))

    model = ConfidenceModel(split.captions.vocabulary_size, pooled.shape[1])
    confidences = model.fit(pooled, token_ids, log_probabilities, scores)
    return model, compute_confidence_auc(confidences.numpy(), scores.numpy())


def compute_confidence_auc(confidences: np.ndarray, cider: np.ndarray) -> float | None:
    """Return the AUC of `confidences` [images] as a classifier of `cider` [images] above its lower quartile."""
    is_positive = cider > np.quantile(cider, LOW_QUALITY_QUANTILE)
    return compute_auc(confidences[is_positive], confidences[~is_positive]) if is_positive.any() else None
