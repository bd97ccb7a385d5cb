"""The contract of `prepare_batch` and `compute_loss`, and the training behaviour of each objective."""

import copy

import pytest
import torch

from captionry.config.sections import DiscriminatorSettings
from captionry.decoding import rollout
from captionry.models.base import shift_tokens_right
from captionry.models.discriminator import Discriminator
from captionry.models.text_guided.index import AttributeHead
from captionry.pipeline.plan import get_best_metrics
from captionry.text.vocabulary import END, FIRST_WORD, PAD
from captionry.training.distributed import DistributedContext
from captionry.training.objectives.attributes import AttributeObjective
from captionry.training.objectives.base import TrainingContext
from captionry.training.objectives.discriminator import DiscriminatorObjective, DiscriminatorTrainer
from captionry.training.objectives.mle import MleObjective, apply_scheduled_sampling
from captionry.training.objectives.scst import GanObjective, compute_advantages
from captionry.training.sampler import BatchSampler
from captionry.training.validation import CiderValidation
from support.factories import CPU, SHAPE, build_random_features, build_toy_generator, build_toy_plan, train_plan

PHASES = ["attributes", "mle", "discriminator", "gan"]


def build_objective_and_batch(directory, phase):
    """Return an untrained objective with every optional loss term enabled, and its first batch."""
    overrides = {"mle.scheduled_sampling": 0.5, "mle.scheduled_sampling_start": 0, "gan.lambda": 0.3}
    plan = build_toy_plan(directory, overrides)
    recipe = plan.recipe
    dist_context = DistributedContext(CPU)
    context = TrainingContext(
        plan.splits["train"], plan.splits["val"], recipe.text.max_length, dist_context, torch.float32
    )
    generator = build_toy_generator("transformer", len(plan.vocabulary))
    discriminator = Discriminator(recipe.discriminator, SHAPE, len(plan.vocabulary))
    validation = CiderValidation(context, recipe.decoding)
    if phase == "attributes":
        objective = AttributeObjective(AttributeHead(SHAPE, 8, 0.5), plan.vocabulary, recipe.attributes, context)
    elif phase == "mle":
        settings = recipe.mle.model_copy(update={"distillation_weight": 0.5})
        objective = MleObjective(generator, settings, context, validation)
    elif phase == "discriminator":
        objective = DiscriminatorObjective(discriminator, generator, recipe.discriminator, context)
    else:
        discriminator_trainer = DiscriminatorTrainer(discriminator, recipe.discriminator, context)
        objective = GanObjective(generator, discriminator_trainer, recipe.gan, context, validation)
    batch = next(BatchSampler(context.train, 11, 1, [0], dist_context).iterate_from(0))
    return objective, batch


def copy_weights(objective):
    return [copy.deepcopy(optimizer.model.state_dict()) for optimizer in objective.optimizers]


@pytest.mark.parametrize("phase", PHASES)
def test_compute_loss_is_repeatable_in_eval_mode_and_changes_no_state(tmp_path, phase):
    objective, batch = build_objective_and_batch(tmp_path, phase)
    initial_weights = copy_weights(objective)
    inputs = objective.prepare_batch(batch)
    objective.model.eval()
    numpy_rng_state = batch.rng.bit_generator.state
    torch_rng_state = torch.get_rng_state()

    first = objective.compute_loss(inputs)
    second = objective.compute_loss(inputs)

    assert first.loss.requires_grad
    assert first.loss.isfinite()
    assert first.loss != 0
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    torch.testing.assert_close(copy_weights(objective), initial_weights, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in objective.model.parameters())
    assert batch.rng.bit_generator.state == numpy_rng_state
    assert torch.equal(torch.get_rng_state(), torch_rng_state)


def test_compute_loss_with_distillation_preserves_training_mode(tmp_path):
    objective, batch = build_objective_and_batch(tmp_path, "mle")
    inputs = objective.prepare_batch(batch)
    objective.model.train()
    assert list(objective.compute_loss(inputs).metrics) == ["loss", "KL"]
    assert objective.model.training


@pytest.mark.parametrize("phase", PHASES)
def test_optimize_updates_every_model_of_the_phase(tmp_path, phase):
    objective, batch = build_objective_and_batch(tmp_path, phase)
    initial_weights = copy_weights(objective)
    objective.optimize(objective.prepare_batch(batch), batch.progress_fraction)
    assert objective.model.training == (phase != "gan")
    for before, after in zip(initial_weights, copy_weights(objective), strict=True):
        assert any(not torch.equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize("reward", ["cider", "bleu"])
@pytest.mark.parametrize("baseline", ["mean", "greedy"])
def test_scst_increases_reward(tmp_path, reward, baseline):
    gan = {"gan.reward": reward, "gan.baseline": baseline, "gan.lambda": 0, "gan.epochs": 20, "gan.learning_rate": 3e-3}
    plan = train_plan(tmp_path, gan | {"mle.epochs": 10})
    history = plan.phases["gan"].read_result()["history"]
    assert history[-1]["train"]["reward"] > 1.2 * history[0]["train"]["reward"]
    assert "discriminator" not in plan.phases


def test_reward_is_lambda_weighted_sum_of_d_and_q(tmp_path):
    metrics = train_plan(tmp_path, {"gan.lambda": 0.3}).phases["gan"].read_result()["history"][0]["train"]
    assert metrics["reward"] == pytest.approx(0.3 * metrics["D"] + 0.7 * metrics["Q"], rel=1e-5)


def test_advantages_subtract_leave_one_out_mean_or_greedy_reward():
    rewards = torch.tensor([[1.0, 2.0, 6.0], [0.1, 0.1, 0.1]])
    assert compute_advantages(rewards, None).tolist() == [[-3, -1.5, 4.5], [0, 0, 0]]
    assert compute_advantages(rewards, torch.tensor([2.0, 0.1])).tolist() == [[-1, 0, 4], [0, 0, 0]]


def test_cnn_discriminator_learns_to_detect_mismatched_captions(tmp_path):
    overrides = {"discriminator.kind": "cnn", "discriminator.epochs": 30, "discriminator.learning_rate": 1e-2}
    assert get_best_metrics(train_plan(tmp_path, overrides).phases["discriminator"])["AUC_wrong"] > 0.75


@pytest.mark.parametrize("kind", ["rnn", "cnn"])
def test_discriminator_output_is_independent_of_padding(kind):
    discriminator = Discriminator(DiscriminatorSettings(kind=kind, width=8), SHAPE, 6).eval()
    features = build_random_features(1)
    unpadded = torch.tensor([[[FIRST_WORD, END]]])
    padded = torch.tensor([[[FIRST_WORD, END] + [PAD] * 5]])
    torch.testing.assert_close(discriminator(features, unpadded), discriminator(features, padded))


def test_scheduled_sampling_inputs_match_model_samples():
    generator = build_toy_generator("rnn", 30).eval()
    generator.output.bias.data[END] = -100
    draws = torch.rand(6, 2, 9)
    context = generator.encode_inputs(build_random_features(6))
    captions = torch.full((6, 2, 9), FIRST_WORD)

    is_replaced = torch.ones_like(captions, dtype=torch.bool)
    sampled_ids = apply_scheduled_sampling(generator, context, captions, is_replaced, draws.roll(1, 2))
    assert torch.equal(sampled_ids, shift_tokens_right(rollout(generator, context, 9, draws=draws)))

    is_replaced = torch.rand(6, 2, 9) < 0.25
    mixed_ids = apply_scheduled_sampling(generator, context, captions, is_replaced, draws)
    assert torch.equal(mixed_ids[~is_replaced], shift_tokens_right(captions)[~is_replaced])
    assert (mixed_ids != shift_tokens_right(captions)).any()


def test_scheduled_sampling_is_inactive_before_its_start_fraction(tmp_path):
    def train_history(probability):
        overrides = {"mle.epochs": 4, "gan.epochs": 0, "mle.scheduled_sampling": probability}
        return train_plan(tmp_path, overrides).phases["mle"].read_result()["history"]

    teacher_forced = train_history(0)
    scheduled = train_history(0.5)
    assert teacher_forced[:2] == scheduled[:2]
    assert teacher_forced[3]["train"]["loss"] < scheduled[3]["train"]["loss"]
