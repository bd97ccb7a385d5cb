import copy

import pytest
import torch

from captionry.config.sections import MleSettings
from captionry.models.layers import FeatureModel
from captionry.recipe import load_recipe
from captionry.training.distributed import DistributedContext
from captionry.training.optimizer import ScheduledOptimizer
from support.factories import CPU, SHAPE, train_plan

REFERENCE_OPTIMIZERS = {
    "adam": (torch.optim.Adam, {"betas": (0.9, 0.98)}),
    "nadam": (torch.optim.NAdam, {"betas": (0.9, 0.98)}),
    "rmsprop": (torch.optim.RMSprop, {"alpha": 0.9}),
    "sgd": (torch.optim.SGD, {"momentum": 0.9}),
}


def build_optimizer(name="adam", weight_decay=0):
    """Return an optimizer of one 2 x 2 matrix, without warm-up or effective gradient clipping."""
    model = FeatureModel(SHAPE)
    model.weight = torch.nn.Parameter(torch.tensor([[1.0, -2.0], [0.5, 3.0]]))
    settings = MleSettings(learning_rate=0.1, warmup=0, weight_decay=weight_decay, max_grad_norm=1e6)
    return ScheduledOptimizer(model, settings, DistributedContext(CPU), name)


def test_backward_replaces_gradients_and_only_step_updates_parameters():
    optimizer = build_optimizer()
    weight = optimizer.model.weight
    initial_weight = weight.detach().clone()
    optimizer.backward(5 * weight.sum())
    optimizer.backward(weight.square().sum())
    assert torch.equal(weight.grad, 2 * initial_weight)
    assert torch.equal(weight, initial_weight)
    optimizer.step(0.5)
    assert (weight.abs() < initial_weight.abs()).all()


@pytest.mark.parametrize("name", REFERENCE_OPTIMIZERS)
def test_updates_match_pytorch_optimizer_with_linear_decay(name):
    optimizer = build_optimizer(name)
    expected_weight = copy.deepcopy(optimizer.model.weight)
    reference_class, options = REFERENCE_OPTIMIZERS[name]
    reference = reference_class([expected_weight], **options)
    for progress_fraction in (0.1, 0.4, 0.7):
        optimizer.backward(optimizer.model.weight.square().sum())
        optimizer.step(progress_fraction)
        reference.param_groups[0]["lr"] = 0.1 * (1 - progress_fraction)
        reference.zero_grad()
        expected_weight.square().sum().backward()
        reference.step()
    torch.testing.assert_close(optimizer.model.weight, expected_weight)


def test_rmsprop_weight_decay_is_decoupled_from_gradient():
    optimizer = build_optimizer("rmsprop", weight_decay=0.5)
    weight = optimizer.model.weight
    expected_weight = weight.detach() * (1 - 0.1 * 0.5)
    optimizer.backward(0 * weight.sum())
    optimizer.step(0)
    torch.testing.assert_close(weight, expected_weight)
    assert optimizer.optimizer.state_dict()["param_groups"][0]["shrinkage"] == 0.5


def test_recipe_selects_optimizer(tmp_path):
    final_losses = set()
    for name in REFERENCE_OPTIMIZERS:
        overrides = {"mle.optimizer": name, "mle.learning_rate": 1e-2, "mle.epochs": 1, "gan.epochs": 0}
        history = train_plan(tmp_path, overrides).phases["mle"].read_result()["history"]
        final_losses.add(history[-1]["train"]["loss"])
    assert len(final_losses) == 4


@pytest.mark.parametrize("name", REFERENCE_OPTIMIZERS)
def test_optimizer_reduces_loss_with_default_learning_rate(tmp_path, name):
    learning_rate = load_recipe(overrides={"mle.optimizer": name}).mle.learning_rate
    overrides = {"mle.optimizer": name, "mle.learning_rate": learning_rate, "mle.epochs": 20, "gan.epochs": 0}
    history = train_plan(tmp_path, overrides).phases["mle"].read_result()["history"]
    assert history[-1]["train"]["loss"] < 0.6 * history[0]["train"]["loss"]
