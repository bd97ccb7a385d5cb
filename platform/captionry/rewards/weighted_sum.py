"""The reward of a complete caption: lambda * D + (1 - lambda) * Q - repetition_penalty * repetitions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from captionry.config.entry_points import load_entry_point
from captionry.config.rewards import REWARD_TERMS
from captionry.config.sections import GanSettings
from captionry.encoders.features import Features
from captionry.models.discriminator import Discriminator
from captionry.rewards.base import RewardBatch, RewardContext, RewardTerm
from captionry.rewards.terms import DiscriminatorTerm, RepetitionTerm
from captionry.rewards.text_function import TextFunctionTerm
from captionry.text.tokenized import TokenizedCaptions
from captionry.text.word_level import WordLevelCaptions


class Reward:
    """The weighted sum of the terms that `settings` enables. Q is the term that `settings.reward` names."""

    def __init__(
        self, settings: GanSettings, references: TokenizedCaptions, max_length: int, discriminator: Discriminator | None
    ) -> None:
        """`discriminator` is None if lambda is 0."""
        self._word_level = WordLevelCaptions(references)
        context = RewardContext(references, self._word_level.references, max_length)
        # The keys are metric names in stage results and reports.
        self._terms = {"Q": build_reward_term(settings.reward, context)}
        self._weights = {"Q": 1.0}
        if discriminator is not None:
            self._terms["D"] = DiscriminatorTerm(context, discriminator)
            self._weights["D"] = settings.lambda_
            self._weights["Q"] = 1 - settings.lambda_
        if settings.repetition_penalty:
            self._terms["repetitions"] = RepetitionTerm(context)
            self._weights["repetitions"] = -settings.repetition_penalty

    @torch.no_grad()
    def __call__(self, images: np.ndarray, features: Features, captions: Tensor) -> dict[str, Tensor]:
        """Score `captions` [images, captions, length] of the training images with the indices `images`.

        The result holds `reward` and each unweighted term, all [images, captions].
        """
        batch = RewardBatch(images, features, captions, self._word_level.convert_to_words(captions))
        scores = {name: term(batch) for name, term in self._terms.items()}
        weighted_scores = [self._weights[name] * score for name, score in scores.items()]
        reward = sum(weighted_scores[1:], start=weighted_scores[0])
        return {"reward": reward, **scores}


def build_reward_term(name: str, context: RewardContext) -> RewardTerm:
    """Instantiate the term that is registered as `name`."""
    implementation: Any = load_entry_point(REWARD_TERMS[name])
    if isinstance(implementation, type) and issubclass(implementation, RewardTerm):
        return implementation(context)
    return TextFunctionTerm(context, name, implementation)
