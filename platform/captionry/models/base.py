"""The interfaces that training and decoding require of a model.

Captions are token ids [images, captions, length]: words, then END, then PAD. A caption that was truncated at the length
limit has no END, and one that is all PAD is absent. Captions are grouped by image so that they share its context.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from captionry.config.generators import GeneratorSettings
from captionry.config.sections import RERANK_UNSUPPORTED
from captionry.encoders.features import Features, FeatureShape
from captionry.models.layers import FeatureModel
from captionry.text.glove import WordVectors
from captionry.text.vocabulary import END, PAD, START
from captionry.utils.errors import CaptionryError

# The encoded images: at least one tensor, each [images, ...].
Context = list[Tensor]
# The cache of the tokens decoded so far: each tensor is [images, captions, ...]. It is empty before the first step.
State = list[Tensor]


class BatchMetadata(NamedTuple):
    """Identifies the images of one training step, and seeds their augmentation."""

    images: Tensor  # [images]: indices into the training split
    draws: Tensor  # [images]: uniform in [0, 1), and identical in every forward pass of the step


class RerankCandidates(NamedTuple):
    """Holds alternative contexts for a batch, and a function that scores the captions decoded from them."""

    contexts: list[Context]
    score_captions: Callable[[Tensor], Tensor]  # [images, captions, length] to [images, captions]; higher is better


class Decoder(nn.Module, ABC):
    """The interface that decoding requires. Generators and ensembles implement it."""

    @abstractmethod
    def encode_inputs(self, features: Features) -> Context:
        """Compute everything that depends only on the images."""

    @abstractmethod
    def decode_step(self, context: Context, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        """Consume `tokens` [images, captions]. Return the logits [images, captions, vocabulary] and the next state.

        CUDA graphs capture this method, so it should neither read a tensor's values nor copy from the host.
        """

    def require_reranking(self) -> None:
        """Raise `CaptionryError` unless `get_rerank_candidates` is supported."""
        raise CaptionryError(RERANK_UNSUPPORTED)

    def get_rerank_candidates(self, features: Features) -> RerankCandidates | None:
        """Return the contexts and the scoring function for `decoding.rerank`, or None if it is unsupported."""
        return None


class Generator(FeatureModel, Decoder):
    """A trainable caption model, defined by `encode_inputs`, `decode_step` and `compute_log_probs`.

    The first two are abstract. `compute_log_probs` defaults to one `decode_step` per position: override it with a
    parallel pass, or subclass `PackedGenerator`. Every other method is an optional hook.
    """

    settings_class: ClassVar[type[GeneratorSettings]]  # set by `register_generator`
    # The parameter [vocabulary, embedding_width] that `text.glove` initializes, and the factor that the model applies.
    embedding_name: ClassVar[str] = "embedding.weight"
    embedding_scale = 1.0

    def __init__(self, settings: Any, shape: FeatureShape, vocabulary_size: int) -> None:
        """`build_generator` calls every subclass with these arguments."""
        super().__init__(shape)

    def compute_log_probs(
        self, context: Context, captions: Tensor, *, as_decoded: bool = False, inputs: Tensor | None = None
    ) -> Tensor:
        """Return log p(caption | image), [images, captions], for `captions` [images, captions, length].

        With `as_decoded`, the distribution is the one that decoding samples from (see `mask_special_tokens_`).
        `inputs` [images, captions, length] replaces the teacher-forcing inputs, `shift_tokens_right(captions)`.
        """
        if inputs is None:
            inputs = shift_tokens_right(captions)
        return self._sum_target_log_probs(context, inputs, captions, as_decoded)

    def forward(self, context: Context, inputs: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
        """Return teacher-forced logits [rows, vocabulary], and each row's index [rows] into the flattened `inputs`.

        Distillation calls this for whole distributions. `inputs` and `owners` are [images, captions, length], and
        `owners` is negative at padding. Only `PackedGenerator` interprets its other values.
        """
        flat_indices = (owners >= 0).flatten().nonzero()[:, 0]
        logits = self._compute_logits_stepwise(context, inputs)
        return logits.flatten(0, 2).index_select(0, flat_indices), flat_indices

    @property
    def bundle_format_version(self) -> int:
        """The oldest bundle format version whose readers can run this generator."""
        return 1

    def encode_training_inputs(self, features: Features, metadata: BatchMetadata) -> Context:
        """Return the context for a training step. An override may vary it by `metadata`."""
        return self.encode_inputs(features)

    def compute_auxiliary_loss(self, context: Context) -> Tensor:
        """Return the term [images] that MLE adds to the loss of each caption of an image."""
        return torch.zeros(len(context[0]), device=context[0].device)

    def compute_attention_maps(self, context: Context, captions: Tensor) -> Tensor | None:
        """Return the attention over the grid for `captions` [images, length], or None if the model has none.

        The shape is [images, length, cells], or [images, 1, cells] if all tokens share one map.
        """
        return None

    @torch.no_grad()
    def load_word_vectors(self, vectors: WordVectors) -> None:
        """Copy `vectors`, zero-padded to the embedding's width. Other rows keep their random initialization."""
        embedding = dict(self.named_parameters(remove_duplicate=False)).get(self.embedding_name)
        if embedding is None:
            raise CaptionryError(
                f"text.glove requires a word embedding, but {type(self).__name__} has no parameter "
                f"{self.embedding_name!r}. Unset text.glove, or set the class's embedding_name."
            )
        values = torch.from_numpy(vectors.values)
        padded_values = functional.pad(values, (0, embedding.shape[1] - values.shape[1]))
        embedding[torch.from_numpy(vectors.ids)] = padded_values / self.embedding_scale

    def _sum_target_log_probs(self, context: Context, inputs: Tensor, targets: Tensor, as_decoded: bool) -> Tensor:
        """Sum the log-probabilities of `targets` [images, captions, length] over their length, excluding padding."""
        logits = self._compute_logits_stepwise(context, inputs).float()
        if as_decoded:
            mask_special_tokens_(logits, is_first=torch.arange(targets.shape[-1], device=logits.device) == 0)
        token_log_probs = logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
        return token_log_probs.masked_fill(targets == PAD, 0).sum(-1)

    def _compute_logits_stepwise(self, context: Context, inputs: Tensor) -> Tensor:
        """Return the logits [images, captions, length, vocabulary] of one `decode_step` per position of `inputs`."""
        state: State = []
        step_logits = []
        for tokens in inputs.unbind(-1):
            logits, state = self.decode_step(context, state, tokens)
            step_logits.append(logits)
        return torch.stack(step_logits, dim=2)


def shift_tokens_right(captions: Tensor) -> Tensor:
    """Return the teacher-forcing inputs for `captions` [..., length]: START, then all tokens except the last."""
    return functional.pad(captions[..., :-1], (1, 0), value=START)


def mask_special_tokens_(logits: Tensor, is_first: Tensor | bool) -> Tensor:
    """Set the `logits` [..., vocabulary] of PAD, START and UNKNOWN to -inf in-place, and of END where `is_first`.

    `is_first` marks a caption's first position. A tensor must broadcast to `logits.shape[:-1]`.
    """
    masked_count = END + 1 if is_first is True else END  # END has the highest id of the special tokens
    logits[..., :masked_count].fill_(-torch.inf)
    if isinstance(is_first, Tensor):
        logits[..., END].masked_fill_(is_first, -torch.inf)
    return logits
