"""Distributed decoding and scoring of a split. Decoding uses float32, as serving does."""

import itertools

import numpy as np

from captionry.config.sections import DecodingSettings
from captionry.decoding import GREEDY, decode
from captionry.features.input_sources import InputSource
from captionry.metrics.frequencies import EMPTY_DOCUMENT, get_sample_indices
from captionry.metrics.token_scores import CiderD
from captionry.models.base import Decoder, Generator
from captionry.text.tokenized import TokenizedCaptions
from captionry.text.vocabulary import Vocabulary, mask_end_token
from captionry.text.word_level import WordLevelCaptions
from captionry.training.distributed import DistributedContext
from captionry.training.objectives.base import TrainingContext, ValidationResult
from captionry.training.sampler import iterate_eval_batches
from captionry.utils.events import Progress, ProgressEvent


class CiderValidation:
    """Computes the reported CIDEr on word ids: END is excluded, and document frequencies cover the whole split."""

    def __init__(
        self, training_context: TrainingContext, decoding: DecodingSettings, use_training_frequencies: bool = False
    ) -> None:
        """`use_training_frequencies` adds the documents that `captionry.metrics.frequencies` uses for a small split."""
        self._training_context = training_context
        self._decoding = decoding.model_copy(update={"rerank": False})
        val_captions = training_context.val.captions
        if use_training_frequencies:
            stride = get_sample_indices(len(training_context.train)).step
            training_sample = itertools.islice(training_context.train.captions.iterate_texts(), 0, None, stride)
            # The validation images come first, so they keep their indices.
            documents = [*val_captions.iterate_texts(), *training_sample, EMPTY_DOCUMENT]
            self._references = TokenizedCaptions(documents, Vocabulary([]))
        else:
            self._references = WordLevelCaptions(val_captions).references
        self._cider = CiderD(map(mask_end_token, self._references.iterate_batches()))

    def __call__(self, generator: Generator) -> ValidationResult:
        """Score `generator` with greedy decoding and with the recipe's decoding."""
        generator.eval()
        cider, captions = self._decode_and_score(generator, GREEDY)
        greedy_cider = cider
        if self._decoding.method != "greedy":
            cider, captions = self._decode_and_score(generator, self._decoding)
        return ValidationResult({"CIDEr": cider, "greedy_CIDEr": greedy_cider}, captions)

    def _decode_and_score(self, generator: Generator, decoding: DecodingSettings) -> tuple[float, list[str]]:
        """Return the mean CIDEr of the validation split, and one caption for each image."""
        split = self._training_context.val
        dist_context = self._training_context.dist_context
        local_scores = []
        local_texts = []
        for image_indices, features in iterate_eval_batches(split.features, dist_context):
            token_ids = decode(generator, features, decoding, self._training_context.max_length)
            texts = [split.captions.words.to_text(caption) for caption in token_ids.tolist()]
            word_ids = token_ids[:, None]
            if self._references is not split.captions:  # the references have different ids
                retokenized = TokenizedCaptions(([text] for text in texts), self._references.words)
                word_ids = retokenized.get_padded_batch(np.arange(len(texts))).to(token_ids.device)
            references = self._references.get_padded_batch(image_indices)
            scores = self._cider(mask_end_token(word_ids), mask_end_token(references))
            local_scores += scores[:, 0].tolist()
            local_texts += texts
        mean_score = sum(dist_context.all_gather_list(local_scores)) / len(split)
        return mean_score, dist_context.all_gather_list(local_texts)


def decode_split(
    generator: Decoder,
    input_source: InputSource,
    decoding: DecodingSettings,
    max_length: int,
    dist_context: DistributedContext,
    progress: Progress,
    task: str = "Captioning",
) -> list[list[int]]:
    """Return the token ids of one caption for each image of `input_source`. All workers must call this function."""
    generator.eval()
    image_count = len(input_source)
    local_captions: list[list[int]] = []
    progress(ProgressEvent(task, 0, image_count))
    for _, features in iterate_eval_batches(input_source, dist_context):
        local_captions += decode(generator, features, decoding, max_length).tolist()
        estimated_count = len(local_captions) * dist_context.world_size
        progress(ProgressEvent(task, min(estimated_count, image_count - 1), image_count))
    captions = dist_context.all_gather_list(local_captions)
    progress(ProgressEvent(task, image_count, image_count))
    return captions
