"""Greedy decoding and ancestral sampling, in one batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from captionry.decoding.strategy import DecodeOutput, DecodeState, DecodingStrategy
from captionry.models.base import Context, Decoder, mask_special_tokens_
from captionry.text.vocabulary import END, PAD, START


@dataclass(frozen=True)
class Sampling(DecodingStrategy):
    """Decodes an optional greedy caption, then the samples. Its input is the draws [images, samples, max_length]."""

    include_greedy: bool
    temperature: float = 1.0
    with_log_probabilities: bool = True  # if False, the output's log-probabilities are 0

    def create_state(self, context: Context, strategy_inputs: list[Tensor]) -> DecodeState:
        (draws,) = strategy_inputs
        image_count, sample_count, _ = draws.shape
        caption_count = int(self.include_greedy) + sample_count
        captions = torch.full((image_count, caption_count, self.max_length), PAD, device=draws.device)
        has_ended = torch.zeros_like(captions[..., 0], dtype=torch.bool)
        log_probabilities = torch.zeros_like(has_ended, dtype=torch.float32)
        return DecodeState(DecodeOutput(captions, log_probabilities), has_ended.all(1), [draws, has_ended], [])

    def decode_token(self, decoder: Decoder, context: Context, state: DecodeState, position: int) -> DecodeState:
        captions, log_probabilities = state.output
        draws, has_ended = state.strategy_state
        previous_tokens = captions[..., position - 1] if position else torch.full_like(captions[..., 0], START)
        logits, decoder_state = decoder.decode_step(context, state.decoder_state, previous_tokens)
        mask_special_tokens_(logits, is_first=position == 0)

        tokens = self._select_tokens(logits, draws[..., position]).masked_fill(has_ended, PAD)
        captions[..., position] = tokens
        if self.with_log_probabilities:
            token_log_probabilities = logits.float().log_softmax(-1).gather(2, tokens[..., None])[..., 0]
            log_probabilities = log_probabilities + token_log_probabilities.masked_fill(has_ended, 0)
        has_ended = has_ended | (tokens == END)
        output = DecodeOutput(captions, log_probabilities)
        return DecodeState(output, has_ended.all(1), [draws, has_ended], decoder_state)

    def _select_tokens(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Map `logits` [images, captions, vocabulary] and `draws` [images, samples] to tokens [images, captions]."""
        tokens = []
        if self.include_greedy:
            tokens.append(logits[:, :1].max(-1).indices)
        if draws.shape[1]:
            sample_logits = logits[:, int(self.include_greedy) :].float()
            if self.temperature != 1:
                sample_logits = sample_logits / self.temperature
            tokens.append(sample(sample_logits, draws))
        return torch.cat(tokens, dim=1)


def sample(logits: Tensor, draws: Tensor) -> Tensor:
    """Sample one token per row of `logits` [..., vocabulary] by inverting its CDF at `draws` [...], in [0, 1)."""
    cdf = logits.softmax(-1).cumsum_(-1)
    tokens = torch.searchsorted(cdf, draws[..., None] * cdf[..., -1:], right=True)
    return tokens[..., 0].clamp(max=logits.shape[-1] - 1)
