"""The built-in reward terms. They operate on token ids."""

import torch
from torch import Tensor

from captionry.metrics.token_scores import CiderD, compute_bleu
from captionry.models.discriminator import Discriminator
from captionry.rewards.base import RewardBatch, RewardContext, RewardTerm
from captionry.text.english import FUNCTION_WORDS
from captionry.text.vocabulary import FIRST_WORD


class CiderTerm(RewardTerm):
    """CIDEr-D, with document frequencies from the training references."""

    def __init__(self, context: RewardContext) -> None:
        super().__init__(context)
        self._cider = CiderD(context.word_references.iterate_batches(context.max_length))

    def __call__(self, batch: RewardBatch) -> Tensor:
        return self._cider(batch.word_ids, _get_reference_ids(self.context, batch))


class BleuTerm(RewardTerm):
    """Sentence-level BLEU-4."""

    def __call__(self, batch: RewardBatch) -> Tensor:
        return compute_bleu(batch.word_ids, _get_reference_ids(self.context, batch))


class DiscriminatorTerm(RewardTerm):
    """The discriminator's probability that a caption is a reference of its image."""

    def __init__(self, context: RewardContext, discriminator: Discriminator) -> None:
        super().__init__(context)
        self._discriminator = discriminator

    def __call__(self, batch: RewardBatch) -> Tensor:
        self._discriminator.eval()
        return self._discriminator(batch.features, batch.token_ids).float().sigmoid()


class RepetitionTerm(RewardTerm):
    """The number of content words that occurred earlier in the same caption."""

    def __init__(self, context: RewardContext) -> None:
        super().__init__(context)
        ids_by_word = context.word_references.words.get_ids_by_token()
        function_word_ids = [ids_by_word[word] for word in FUNCTION_WORDS if word in ids_by_word]
        self._repeatable_ids = torch.tensor([*range(FIRST_WORD), *function_word_ids])

    def __call__(self, batch: RewardBatch) -> Tensor:
        sorted_ids = batch.word_ids.sort(-1).values
        is_repeated = sorted_ids[..., 1:] == sorted_ids[..., :-1]
        is_repeatable = torch.isin(sorted_ids[..., 1:], self._repeatable_ids.to(sorted_ids.device))
        return (is_repeated & ~is_repeatable).sum(-1).float()


def _get_reference_ids(context: RewardContext, batch: RewardBatch) -> Tensor:
    """Return the word ids of the references of the batch's images, [images, references, length]."""
    return context.word_references.get_padded_batch(batch.image_indices, context.max_length)
