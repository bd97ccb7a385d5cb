"""Tests that a new generator needs only its two classes and one `register_generator` call."""

import subprocess
import sys
from typing import Literal

import pytest
import torch
from torch import nn

from captionry import CaptionryError
from captionry.bundle import Bundle
from captionry.config.generators import GENERATOR_SETTINGS, GeneratorSettings, RnnSettings
from captionry.decoding import decode, rollout
from captionry.models import GENERATORS, Generator, build_generator, register_generator
from captionry.models.base import mask_special_tokens_, shift_tokens_right
from captionry.models.rnn import RnnGenerator
from captionry.pipeline.plan import get_best_metrics
from captionry.recipe import load_recipe
from captionry.storage.paths import Location
from captionry.text.vocabulary import PAD
from support.factories import SHAPE, build_bundle, build_random_features, train_plan


class GruSettings(GeneratorSettings):
    kind: Literal["toy-gru"] = "toy-gru"
    width: int = 16
    layers: int = 1


class StepwiseGruGenerator(Generator):
    """Implements only the two abstract methods."""

    def __init__(self, settings, shape, vocabulary_size):
        super().__init__(settings, shape, vocabulary_size)
        self.image_projection = nn.Linear(shape.pooled, settings.width)
        self.token_embedding = nn.Embedding(vocabulary_size, settings.width)
        self.gru = nn.GRU(settings.width, settings.width, settings.layers, batch_first=True)
        self.output = nn.Linear(settings.width, vocabulary_size)

    def encode_inputs(self, features):
        return [self.image_projection(self.standardize(features.pooled, "pooled"))]

    def decode_step(self, context, state, tokens):
        hidden = state[0].flatten(0, 1).transpose(0, 1).contiguous() if state else None
        logits, hidden = self._run_gru(context, tokens[..., None], hidden)
        return logits[:, :, 0], [hidden.transpose(0, 1).unflatten(0, tokens.shape)]

    def _run_gru(self, context, tokens, hidden):
        inputs = self.token_embedding(tokens) + context[0][:, None, None]
        outputs, hidden = self.gru(inputs.flatten(0, 1), hidden)
        return self.output(outputs).unflatten(0, tokens.shape[:2]), hidden


class ParallelGruGenerator(StepwiseGruGenerator):
    """Also implements `compute_log_probs`, in one pass over all positions."""

    def compute_log_probs(self, context, captions, *, as_decoded=False, inputs=None):
        logits, _ = self._run_gru(context, shift_tokens_right(captions) if inputs is None else inputs, None)
        if as_decoded:
            logits = mask_special_tokens_(logits.clone(), torch.arange(captions.shape[-1]) == 0)
        log_probs = logits.log_softmax(-1).gather(-1, captions[..., None])[..., 0]
        return log_probs.masked_fill(captions == PAD, 0).sum(-1)


@pytest.fixture(autouse=True)
def unregister_generator():
    yield
    GENERATORS.pop("toy-gru", None)
    GENERATOR_SETTINGS.pop("toy-gru", None)


@pytest.mark.parametrize("generator_class", [StepwiseGruGenerator, ParallelGruGenerator])
def test_registered_generator_trains_saves_loads_and_decodes(tmp_path, generator_class):
    register_generator(GruSettings, generator_class)
    plan = train_plan(tmp_path, {"generator.kind": "toy-gru", "mle.epochs": 12, "mle.scheduled_sampling": 0.1})
    assert list(plan.phases) == ["mle", "discriminator", "gan"]
    assert all(stage.is_done() for stage in plan.phases.values())
    assert get_best_metrics(plan.phases["gan"])["CIDEr"] > 1

    build_bundle(plan).save(Location.from_uri(tmp_path / "model"))
    bundle = Bundle.load(tmp_path / "model")
    assert type(bundle.generator) is generator_class
    assert bundle.recipe.generator == GruSettings(width=32)
    tokens = decode(bundle.generator, plan.splits["test"].features.read(range(13)), bundle.recipe.decoding, 12)
    captions = [bundle.vocabulary.to_text(caption) for caption in tokens.tolist()]
    assert captions == plan.list_predictions()[-1].stage.read_result()["captions"]

    fine_tuning = {"init": str(tmp_path / "model"), "mle.distillation_weight": 1, "gan.epochs": 0}
    fine_tuned_plan = train_plan(tmp_path, {"generator.kind": "toy-gru"} | fine_tuning)
    assert fine_tuned_plan.phases["mle"].read_result()["history"][-1]["train"]["KL"] > 0


@pytest.mark.parametrize("as_decoded", [False, True])
def test_default_log_probs_and_gradients_match_parallel_pass(as_decoded):
    torch.manual_seed(0)
    generator = ParallelGruGenerator(GruSettings(layers=2), SHAPE, 7)
    context = generator.encode_inputs(build_random_features(3))
    captions = rollout(generator, context, 8, draws=torch.rand(3, 4, 8))
    captions[1, 2] = PAD

    actual = Generator.compute_log_probs(generator, context, captions, as_decoded=as_decoded)
    expected = generator.compute_log_probs(context, captions, as_decoded=as_decoded)
    torch.testing.assert_close(actual, expected)
    actual_gradients = torch.autograd.grad(actual.sum(), generator.parameters(), retain_graph=True)
    torch.testing.assert_close(actual_gradients, torch.autograd.grad(expected.sum(), generator.parameters()))


def test_default_forward_returns_one_row_per_token():
    torch.manual_seed(0)
    generator = StepwiseGruGenerator(GruSettings(), SHAPE, 7)
    context = generator.encode_inputs(build_random_features(2))
    captions = torch.tensor([[[4, 5, 6]], [[6, PAD, PAD]]])
    inputs = shift_tokens_right(captions)
    logits, flat_indices = generator(context, inputs, torch.where(captions != PAD, 0, -1))
    assert flat_indices.tolist() == [0, 1, 2, 3]
    expected, _ = generator._run_gru(context, inputs, None)
    torch.testing.assert_close(logits, expected.flatten(0, 2)[:4])


def test_glove_without_embedding_parameter_names_the_setting(tmp_path):
    register_generator(GruSettings, StepwiseGruGenerator)
    (tmp_path / "glove.txt").write_text("dog 1 2 3\ncat 4 5 6\n")
    with pytest.raises(CaptionryError, match=r"text\.glove.*StepwiseGruGenerator.*embedding_name"):
        train_plan(tmp_path, {"generator.kind": "toy-gru", "text.glove": str(tmp_path / "glove.txt")})


def test_registration_rejects_conflicting_or_missing_kind():
    class ConflictingSettings(GeneratorSettings):
        kind: Literal["rnn"] = "rnn"

    with pytest.raises(ValueError, match="'rnn' is already registered"):
        register_generator(RnnSettings, StepwiseGruGenerator)
    with pytest.raises(ValueError, match="'rnn' is already registered"):
        register_generator(ConflictingSettings, RnnGenerator)
    with pytest.raises(ValueError, match="kind requires a string default"):
        register_generator(GeneratorSettings, StepwiseGruGenerator)
    settings = load_recipe(overrides={"generator.kind": "rnn"}).generator
    assert type(settings) is RnnSettings
    assert type(build_generator(settings, SHAPE, 7)) is RnnGenerator


def test_recipe_of_each_built_in_kind_parses_without_pytorch():
    script = (
        "import sys\n"
        "from captionry.recipe import load_recipe\n"
        "for kind in sys.argv[1:]:\n"
        "    assert load_recipe(overrides={'generator.kind': kind}).generator.kind == kind\n"
        "assert 'torch' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", script, *GENERATORS], check=True)
