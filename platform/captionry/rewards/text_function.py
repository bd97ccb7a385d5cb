"""The adapter that turns a function of text into a reward term."""

import torch
from torch import Tensor

from captionry.rewards.base import RewardBatch, RewardContext, RewardFunction, RewardTerm
from captionry.text.vocabulary import PAD
from captionry.utils.errors import CaptionryError


class TextFunctionTerm(RewardTerm):
    """Decodes a batch to text and scores it with one call of `function`. `name` identifies the term in errors."""

    def __init__(self, context: RewardContext, name: str, function: RewardFunction) -> None:
        super().__init__(context)
        self._name = name
        self._function = function

    def __call__(self, batch: RewardBatch) -> Tensor:
        vocabulary = self.context.references.words
        reference_ids = self.context.references.get_padded_batch(batch.image_indices)
        captions: list[str] = []
        references: list[list[str]] = []
        for caption_rows, reference_rows in zip(batch.token_ids.tolist(), reference_ids.tolist(), strict=True):
            image_references = [vocabulary.to_text(row) for row in reference_rows if row[0] != PAD]
            for row in caption_rows:
                captions.append(vocabulary.to_text(row))
                references.append(image_references)
        scores = self._validate_scores(self._function(captions=captions, references=references), captions)
        return scores.reshape(batch.token_ids.shape[:2]).to(batch.token_ids.device)

    def _validate_scores(self, values: object, captions: list[str]) -> Tensor:
        """Return `values` as a tensor [captions], or raise `CaptionryError`."""
        requirement = f"gan.reward={self._name} must return one finite number for each of {len(captions)} captions"
        try:
            scores = torch.as_tensor(values, dtype=torch.float32)
        except (TypeError, ValueError, RuntimeError) as error:
            raise CaptionryError(f"{requirement}; got {type(values).__name__} ({error}).") from error
        if scores.shape != (len(captions),):
            raise CaptionryError(f"{requirement}; got shape {list(scores.shape)}.")
        if not scores.isfinite().all():
            index = int(scores.isfinite().int().argmin())
            raise CaptionryError(f"{requirement}; got {float(scores[index])} for {captions[index]!r}.")
        return scores
