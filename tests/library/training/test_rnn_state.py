"""The properties of recurrent state that training depends on."""

import pytest
import torch

from captionry.config.generators import RnnSettings
from captionry.models import build_generator
from captionry.models.unroll import step_rnn, unroll
from captionry.text.vocabulary import FIRST_WORD
from support.factories import SHAPE, build_random_features


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("image", ["init-inject", "pre-inject"])
def test_untrained_rnn_retains_image_state_after_long_caption(cell, image):
    torch.manual_seed(0)
    generator = build_generator(RnnSettings(cell=cell, image=image, width=32), SHAPE, 30).eval()
    context = generator.encode_inputs(build_random_features(8))
    state = []
    logit_deviations = []
    for token_id in torch.randint(FIRST_WORD, 30, (20,)):
        logits, state = generator.decode_step(context, state, token_id.expand(8, 1))
        logit_deviations.append(logits.std(0).mean())
    assert logit_deviations[-1] > logit_deviations[0] / 3


@pytest.mark.parametrize("sequence_count", [1, 3, 20])
def test_skipping_finished_sequences_preserves_outputs(sequence_count):
    torch.manual_seed(0)
    rnn = torch.nn.LSTM(4, 5, 2, batch_first=True)
    inputs = torch.randn(sequence_count, 9, 4)
    lengths = torch.randint(9, (sequence_count,))
    state = [torch.randn(sequence_count, 2, 5) for _ in range(2)]
    mask = torch.arange(9) < lengths[:, None]
    torch.testing.assert_close(unroll(rnn, inputs, lengths, state)[mask], step_rnn(rnn, inputs, state)[0][mask])
