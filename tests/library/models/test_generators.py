"""Tests every registered generator with every decoding method."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from captionry.config.sections import DecodingSettings
from captionry.decoding import GREEDY, decode, decode_candidates, rollout
from captionry.encoders.features import Features
from captionry.models import GENERATORS, PackedGenerator
from captionry.models.base import mask_special_tokens_
from captionry.models.packed import get_owned_mask
from captionry.text.vocabulary import END, FIRST_WORD, PAD, START, UNKNOWN
from captionry.utils.devices import select_compute_dtype
from support.factories import CPU, beam_search, build_random_features, build_toy_generator

WORD_COUNT = 3
GENERATOR_VARIANTS = [{"kind": kind} for kind in GENERATORS] + [
    {"kind": "rnn", "cell": "gru", "join": "concatenate"},
    {"kind": "rnn", "image": "init-inject"},
    {"kind": "rnn", "image": "init-inject", "cell": "gru"},
    {"kind": "rnn", "image": "pre-inject", "word_width": 24},
    {"kind": "rnn", "image": "par-inject"},
]
NARROW_BEAM = DecodingSettings(beam_size=3)
WIDE_BEAM = DecodingSettings(beam_size=20)
SAMPLING = DecodingSettings(method="sample")
DECODING_VARIANTS = [GREEDY, NARROW_BEAM, WIDE_BEAM, SAMPLING]
DECODING_SETTINGS_STRATEGY = st.builds(
    DecodingSettings,
    method=st.sampled_from(["beam", "greedy", "sample"]),
    beam_size=st.integers(1, 9),
    length_penalty=st.floats(0, 4),
    temperature=st.floats(0.01, 100),
    seed=st.integers(0, 2**32 - 1),
)


def build_correlated_features(image_count, seed=0):
    """Return features whose cells are noisy copies of the pooled vector, since some generators read only one part."""
    pooled, grid = build_random_features(image_count, seed=seed)
    return Features(pooled, grid / 4 + pooled[:, None, [*range(7), -1]])


@pytest.fixture(scope="module", params=GENERATOR_VARIANTS, ids=str)
def partially_trained_generator(request):
    """Its captions depend on the image and vary in length, but its entropy is high enough for beam search to matter."""
    model = build_toy_generator(vocabulary_size=FIRST_WORD + WORD_COUNT, **request.param)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(100):
        features = build_correlated_features(64, seed=step)
        word_scores = (features.pooled[:, :6] + torch.randn(64, 6)).sigmoid()
        words = FIRST_WORD + (word_scores * WORD_COUNT).long().clamp(max=WORD_COUNT - 1)
        lengths = (3 + 1.5 * features.pooled[:, -1:] + torch.randn(64, 1)).long().clamp(1, 5)
        captions = words.masked_fill(torch.arange(6) > lengths, PAD).scatter(1, lengths, END)
        loss = -model.compute_log_probs(model.encode_inputs(features), captions[:, None]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


@pytest.fixture
def generator(partially_trained_generator):
    torch.manual_seed(0)
    return copy.deepcopy(partially_trained_generator)


def add_logit_bias(generator, token, bias):
    decode_step = generator.decode_step

    def decode_step_with_bias(*arguments):
        logits, state = decode_step(*arguments)
        logits[..., token] += bias
        return logits, state

    generator.decode_step = decode_step_with_bias


def enumerate_captions(max_length):
    """Return every caption that ends within `max_length` tokens, [captions, max_length]."""
    captions = []
    for length in range(1, max_length):
        for words in itertools.product(range(FIRST_WORD, FIRST_WORD + WORD_COUNT), repeat=length):
            captions.append([*words, END] + [PAD] * (max_length - length - 1))
    return torch.tensor(captions)


def strip_padding(captions):
    """Convert `captions` [captions, length] to lists without PAD."""
    return [[token for token in caption if token != PAD] for caption in captions.tolist()]


def compute_stepwise_log_probs(generator, context, captions, as_decoded):
    """Compute the reference for `compute_log_probs` with `decode_step`."""
    totals = torch.zeros(captions.shape[:2])
    tokens = torch.full(captions.shape[:2], START)
    state = []
    for position, targets in enumerate(captions.unbind(2)):
        logits, state = generator.decode_step(context, state, tokens)
        if as_decoded:
            logits = mask_special_tokens_(logits.clone(), position == 0)
        log_probs = logits.log_softmax(-1).gather(2, targets[..., None])[..., 0]
        totals = totals + log_probs.masked_fill(targets == PAD, 0)
        tokens = targets
    return totals


def compute_gradients(generator, log_probs):
    return torch.autograd.grad(log_probs.sum(), generator.parameters(), materialize_grads=True)


@pytest.mark.parametrize("as_decoded", [False, True])
def test_log_probs_match_stepwise_decoding(generator, as_decoded):
    context = generator.encode_inputs(build_correlated_features(9))
    captions = rollout(generator, context, 14, draws=torch.rand(9, 4, 14))
    captions[2, 1] = PAD  # an image with fewer captions
    expected = compute_stepwise_log_probs(generator, context, captions, as_decoded)
    actual = generator.compute_log_probs(context, captions, as_decoded=as_decoded)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_shared_prefixes_are_computed_once_with_equal_gradients(generator):
    if not isinstance(generator, PackedGenerator):
        pytest.skip("only a PackedGenerator shares prefixes")
    features = build_correlated_features(2)
    captions = enumerate_captions(4)[torch.randint(39, (2, 12))]
    captions[0, 0] = PAD  # an absent caption also has START as its first input
    weights = torch.randn(2, 12)
    owned_counts = []

    def record_owned_count(module, inputs, output):
        owned_counts.append(int(get_owned_mask(inputs[2]).sum()))

    def compute_weighted_gradients(features, captions):
        log_probs = generator.compute_log_probs(generator.encode_inputs(features), captions, as_decoded=True)
        return compute_gradients(generator, log_probs.view(2, 12) * weights)

    generator.requires_grad_().register_forward_hook(record_owned_count)
    actual = compute_weighted_gradients(features, captions)
    repeated_features = Features(features.pooled.repeat_interleave(12, 0), features.grid.repeat_interleave(12, 0))
    expected = compute_weighted_gradients(repeated_features, captions.view(24, 1, 4))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    prefixes = set()
    for image_index, image_captions in enumerate(captions):
        for tokens in strip_padding(image_captions):
            prefixes.update((image_index, *tokens[:length]) for length in range(len(tokens)))
    assert owned_counts == [len(prefixes), (captions != PAD).sum()]


def test_as_decoded_gradients_match_stepwise_decoding(generator):
    features = build_correlated_features(3)
    captions = enumerate_captions(3)[4:7, None]
    generator.requires_grad_()
    expected = compute_stepwise_log_probs(generator, generator.encode_inputs(features), captions, as_decoded=True)
    actual = generator.compute_log_probs(generator.encode_inputs(features), captions, as_decoded=True)
    torch.testing.assert_close(
        compute_gradients(generator, actual), compute_gradients(generator, expected), atol=1e-4, rtol=1e-4
    )


@pytest.mark.skipif(select_compute_dtype("auto", CPU, for_training=True) != torch.bfloat16, reason="needs bfloat16")
def test_bfloat16_log_probs_are_close_to_float32(generator):
    features = build_correlated_features(3)
    captions = enumerate_captions(4).expand(3, -1, -1)
    with torch.autocast("cpu", torch.bfloat16):
        actual = generator.compute_log_probs(generator.encode_inputs(features), captions)
    expected = generator.compute_log_probs(generator.encode_inputs(features), captions)
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0.03)


def test_sample_frequencies_match_log_probs(generator):
    context = generator.encode_inputs(build_correlated_features(1))
    captions = enumerate_captions(3)
    samples = rollout(generator, context, 3, draws=torch.rand(1, 20_000, 3))[0]
    frequencies = (samples[None] == captions[:, None]).all(-1).float().mean(-1)
    probabilities = generator.compute_log_probs(context, captions[None], as_decoded=True)[0].exp()
    assert probabilities.max() > 0.03
    torch.testing.assert_close(frequencies, probabilities, atol=0.01, rtol=0)


def test_wide_beam_matches_exhaustive_argmax(generator):
    context = generator.encode_inputs(build_correlated_features(8))
    captions = enumerate_captions(4)
    log_probs = generator.compute_log_probs(context, captions.expand(8, -1, -1), as_decoded=True)
    assert torch.equal(beam_search(generator, context, 4, beams=200, length_penalty=0), captions[log_probs.argmax(1)])


def test_wide_beam_matches_exhaustive_ranking(generator):
    features = build_correlated_features(8)
    captions = enumerate_captions(4)
    context = generator.encode_inputs(features)
    log_probs = generator.compute_log_probs(context, captions.expand(8, -1, -1), as_decoded=True)
    output = decode_candidates(generator, features, DecodingSettings(beam_size=64, length_penalty=0), 4, 5)
    assert torch.equal(output.captions, captions[log_probs.topk(5).indices])


@pytest.mark.parametrize("settings", [DecodingSettings(beam_size=3, length_penalty=2), SAMPLING])
def test_first_candidate_is_independent_of_candidate_count(generator, settings):
    features = build_correlated_features(64)
    candidates = decode_candidates(generator, features, settings, 10, 3).captions
    assert strip_padding(candidates[:, 0]) == strip_padding(decode(generator, features, settings, 10))


@pytest.mark.parametrize("max_length", [3, 10])
@pytest.mark.parametrize(
    "settings", [GREEDY, DecodingSettings(length_penalty=2), DecodingSettings(method="sample", temperature=1.5)]
)
def test_decoded_log_probabilities_match_teacher_forcing(generator, settings, max_length):
    features = build_correlated_features(64)
    captions, log_probabilities = decode_candidates(generator, features, settings, max_length, 3)
    expected = generator.compute_log_probs(generator.encode_inputs(features), captions, as_decoded=True)
    torch.testing.assert_close(log_probabilities, expected, atol=1e-3, rtol=1e-4)


def test_length_penalty_increases_caption_length(generator):
    context = generator.encode_inputs(build_correlated_features(256))
    unnormalized_captions = beam_search(generator, context, 12, 4, 0)
    normalized_captions = beam_search(generator, context, 12, 4, 2)
    assert (normalized_captions != PAD).sum() > (unnormalized_captions != PAD).sum()


def test_beam_size_one_matches_greedy(generator):
    features = build_correlated_features(16)
    beam_captions = decode(generator, features, DecodingSettings(beam_size=1), 10)
    assert strip_padding(beam_captions) == strip_padding(decode(generator, features, GREEDY, 10))


@pytest.mark.parametrize("settings", DECODING_VARIANTS)
def test_caption_is_independent_of_batch(generator, settings):
    features = build_correlated_features(24)
    batched_captions = strip_padding(decode(generator, features, settings, 10))
    unbatched_captions = []
    for pooled, grid in zip(features.pooled, features.grid, strict=True):
        unbatched_captions += strip_padding(decode(generator, Features(pooled[None], grid[None]), settings, 10))
    assert batched_captions == unbatched_captions
    assert len({len(caption) for caption in batched_captions}) > 1


@pytest.mark.parametrize("settings", DECODING_VARIANTS)
def test_decoding_excludes_unknown_token_and_empty_caption(generator, settings):
    add_logit_bias(generator, UNKNOWN, 90)
    add_logit_bias(generator, END, 40)
    captions = decode(generator, build_correlated_features(5), settings, 10)
    assert (captions[:, 0] >= FIRST_WORD).all()
    assert (captions[:, 1] == END).all()


@pytest.mark.parametrize("settings", [GREEDY, NARROW_BEAM, SAMPLING])
def test_caption_without_end_is_truncated_at_max_length(generator, settings):
    add_logit_bias(generator, END, -1000)
    captions = decode(generator, build_correlated_features(5), settings, 6)
    assert (captions >= FIRST_WORD).sum(1).tolist() == [6] * 5


@hypothesis_settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(DECODING_SETTINGS_STRATEGY, st.integers(1, 9), st.integers(1, 12), st.integers(0, 99))
def test_decoding_is_well_formed_and_deterministic(
    partially_trained_generator, settings, image_count, max_length, seed
):
    features = build_correlated_features(image_count, seed)
    captions = decode(partially_trained_generator, features, settings, max_length)
    assert len(captions) == image_count
    assert torch.equal(captions, decode(partially_trained_generator, features, settings, max_length))
    for caption in captions.tolist():
        words = list(itertools.takewhile(lambda token: token >= FIRST_WORD, caption))
        assert 1 <= len(words) <= max_length
        padded_caption = [*words, END] + [PAD] * max_length
        assert caption == padded_caption[: len(caption)]
