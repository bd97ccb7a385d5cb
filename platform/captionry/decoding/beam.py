"""Beam search with length normalization.

Hypothesis k is final once no active beam has a higher length-normalized score at its current length. Hypothesis slots
that are still empty at the length limit are filled with the best unfinished beams.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from captionry.decoding.strategy import DecodeOutput, DecodeState, DecodingStrategy
from captionry.models.base import Context, Decoder, mask_special_tokens_
from captionry.text.vocabulary import END, PAD, START


@dataclass(frozen=True)
class BeamSearch(DecodingStrategy):
    """Returns the `hypothesis_count` best captions per image. It has no inputs.

    The strategy state holds the hypotheses' normalized scores [images, hypothesis_count], the beams' tokens including
    START [images, beams, steps + 1], and the beams' log-probabilities [images, beams].
    """

    beam_size: int
    length_penalty: float
    hypothesis_count: int = 1

    def create_state(self, context: Context, strategy_inputs: list[Tensor]) -> DecodeState:
        image_count = len(context[0])
        device = context[0].device
        captions = torch.full((image_count, self.hypothesis_count, self.max_length), PAD, device=device)
        hypothesis_scores = torch.full((image_count, self.hypothesis_count), -torch.inf, device=device)
        prefixes = torch.full((image_count, 1, 1), START, device=device)  # the first step expands this single beam
        beam_log_probs = torch.zeros(image_count, 1, device=device)
        return DecodeState(
            output=DecodeOutput(captions, hypothesis_scores.clone()),
            is_done=torch.zeros(image_count, dtype=torch.bool, device=device),
            strategy_state=[hypothesis_scores, prefixes, beam_log_probs],
            decoder_state=[],
        )

    def decode_token(self, decoder: Decoder, context: Context, state: DecodeState, position: int) -> DecodeState:
        hypothesis_scores, prefixes, beam_log_probs = state.strategy_state
        length = position + 1
        length_normalizer = length**self.length_penalty

        # Extend every beam by every token. The best extensions other than END become the next beams.
        logits, decoder_state = decoder.decode_step(context, state.decoder_state, prefixes[..., -1])
        logits = mask_special_tokens_(logits.float(), is_first=position == 0)
        log_probs = logits.log_softmax(-1).add_(beam_log_probs[..., None])
        image_count, beam_count, vocabulary_size = log_probs.shape
        end_log_probs = log_probs[..., END].clone()
        log_probs[..., END].fill_(-torch.inf)
        beam_log_probs, extensions = log_probs.flatten(1).topk(min(self.beam_size, beam_count * vocabulary_size))

        # An extension by END becomes a hypothesis only if it is at least as probable as the worst next beam.
        is_hypothesis = end_log_probs >= beam_log_probs[:, -1:]
        end_scores = torch.where(is_hypothesis, end_log_probs / length_normalizer, -torch.inf)
        ended_captions = functional.pad(prefixes[..., 1:], (0, 1), value=END)
        ended_captions = functional.pad(ended_captions, (0, self.max_length - length), value=PAD)
        candidates = DecodeOutput.concatenate_captions([state.output, DecodeOutput(ended_captions, end_log_probs)])
        sorted_scores, order = torch.cat([hypothesis_scores, end_scores], dim=1).sort(descending=True, stable=True)
        hypotheses = candidates.select_captions(order[:, : self.hypothesis_count])
        hypothesis_scores = sorted_scores[:, : self.hypothesis_count]

        # A score of +inf fixes the rank of a final hypothesis, so the first does not depend on `hypothesis_count`.
        is_final = beam_log_probs[:, :1] / length_normalizer <= hypothesis_scores
        hypothesis_scores = hypothesis_scores.masked_fill(is_final, torch.inf)

        image_offsets = torch.arange(image_count, device=extensions.device)[:, None] * beam_count
        parent_indices = (image_offsets + extensions // vocabulary_size).flatten()
        prefixes = _reorder_beams(prefixes, parent_indices)
        prefixes = torch.cat([prefixes, extensions[..., None] % vocabulary_size], dim=2)
        decoder_state = [_reorder_beams(tensor, parent_indices) for tensor in decoder_state]

        if length == self.max_length:
            beams = DecodeOutput(prefixes[..., 1:], beam_log_probs)
            hypotheses = self._fill_empty_slots(hypotheses, hypothesis_scores.isneginf(), beams)
        return DecodeState(hypotheses, is_final[:, -1], [hypothesis_scores, prefixes, beam_log_probs], decoder_state)

    def _fill_empty_slots(self, hypotheses: DecodeOutput, is_empty: Tensor, beams: DecodeOutput) -> DecodeOutput:
        """Replace the `hypotheses` at `is_empty` [images, hypothesis_count] by `beams`. The last beam may repeat."""
        beam_count = beams.captions.shape[1]
        beam_indices = is_empty.cumsum(1).clamp(max=beam_count) - 1
        hypothesis_indices = torch.arange(self.hypothesis_count, device=is_empty.device)
        indices = torch.where(is_empty, self.hypothesis_count + beam_indices, hypothesis_indices)
        return DecodeOutput.concatenate_captions([hypotheses, beams]).select_captions(indices)


def _reorder_beams(tensor: Tensor, parent_indices: Tensor) -> Tensor:
    """Gather from `tensor` [images, beams, ...] by `parent_indices`, which index its flattened first two axes."""
    return tensor.flatten(0, 1).index_select(0, parent_indices).unflatten(0, (len(tensor), -1))
