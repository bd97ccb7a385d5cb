"""Greedy decoding, sampling and beam search for any `Decoder`.

An image's captions do not depend on the other images in its batch.
"""

import zlib

import numpy as np
import torch
from torch import Tensor

from captionry.config.sections import DecodingSettings
from captionry.decoding.beam import BeamSearch
from captionry.decoding.cuda_graphs import decode_with_cuda_graphs
from captionry.decoding.sampling import Sampling
from captionry.decoding.strategy import DecodeOutput, DecodingStrategy, decode_eagerly
from captionry.encoders.features import Features
from captionry.models.base import Context, Decoder
from captionry.text.vocabulary import PAD
from captionry.utils.devices import move_to_device

GREEDY = DecodingSettings(method="greedy")


def decode(generator: Decoder, features: Features, settings: DecodingSettings, max_length: int) -> Tensor:
    """Return one caption per image, as token ids [images, length]."""
    output = decode_candidates(generator, features, settings, max_length, 1)
    return _trim_padding(output.captions)[:, 0]


@torch.no_grad()
def decode_candidates(
    generator: Decoder, features: Features, settings: DecodingSettings, max_length: int, max_candidates: int
) -> DecodeOutput:
    """Return up to `max_candidates` captions per image, the preferred one first. They may contain duplicates."""
    candidates = generator.get_rerank_candidates(features) if settings.rerank else None
    if candidates is None:
        context = generator.encode_inputs(features)
        return _decode_context(generator, context, features, settings, max_length, max_candidates)
    outputs = [
        _decode_context(generator, context, features, settings, max_length, 1) for context in candidates.contexts
    ]
    output = DecodeOutput.concatenate_captions(outputs)
    order = candidates.score_captions(output.captions).argsort(dim=1, descending=True, stable=True)
    return output.select_captions(order[:, :max_candidates])


def rollout(
    generator: Decoder, context: Context, max_length: int, *, greedy: bool = False, draws: Tensor | None = None
) -> Tensor:
    """Return captions [images, captions, length]: the greedy one if `greedy`, then one sample per row of `draws`.

    `draws` [images, samples, max_length] is uniform in [0, 1). The caller generates it, so that a sample does not
    depend on the worker or the device that computes it.
    """
    strategy = Sampling(max_length, include_greedy=greedy, with_log_probabilities=False)
    return _trim_padding(_run_sampling(strategy, generator, context, draws).captions)


def _decode_context(
    decoder: Decoder,
    context: Context,
    features: Features,
    settings: DecodingSettings,
    max_length: int,
    max_candidates: int,
) -> DecodeOutput:
    """Decode `context` by `settings.method`. `features` only seeds sampling."""
    if settings.method == "beam":
        beam_size = max(max_candidates, settings.beam_size)
        beam_search = BeamSearch(max_length, beam_size, settings.length_penalty, max_candidates)
        return _run_strategy(beam_search, decoder, context, [])
    if settings.method == "greedy":
        return _run_sampling(Sampling(max_length, include_greedy=True), decoder, context, None)
    sampling = Sampling(max_length, include_greedy=False, temperature=settings.temperature)
    draws = _generate_draws(features, settings.seed, max_candidates, max_length)
    return _run_sampling(sampling, decoder, context, draws)


def _generate_draws(features: Features, seed: int, sample_count: int, max_length: int) -> Tensor:
    """Return uniform draws [images, sample_count, max_length], seeded by an image's features and not by its index."""
    draws = []
    for pooled in features.pooled.cpu().numpy():
        rng = np.random.default_rng((seed, zlib.crc32(pooled.tobytes())))
        draws.append(rng.random((sample_count, max_length), np.float32))
    return torch.from_numpy(np.stack(draws))


def _run_sampling(strategy: Sampling, decoder: Decoder, context: Context, draws: Tensor | None) -> DecodeOutput:
    if draws is None:
        draws = torch.empty(len(context[0]), 0, strategy.max_length)
    return _run_strategy(strategy, decoder, context, [move_to_device(draws, context[0].device)])


@torch.no_grad()
def _run_strategy(
    strategy: DecodingStrategy, decoder: Decoder, context: Context, strategy_inputs: list[Tensor]
) -> DecodeOutput:
    if context[0].is_cuda:
        return decode_with_cuda_graphs(strategy, decoder, context, strategy_inputs)
    return decode_eagerly(strategy, decoder, context, strategy_inputs)


def _trim_padding(captions: Tensor) -> Tensor:
    """Truncate `captions` [..., max_length] to the length of the longest one."""
    length = int((captions != PAD).sum(-1).max())
    return captions[..., :length]
