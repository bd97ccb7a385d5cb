"""Tests fitting the confidence model, and storing it in a bundle."""

import numpy as np
import pytest
import torch

from captionry.bundle import Bundle
from captionry.decoding import decode_candidates
from captionry.inference.ensemble import Ensemble
from captionry.models.confidence import ConfidenceModel
from captionry.pipeline import plan as plan_module
from captionry.storage.paths import Location
from captionry.text.vocabulary import PAD
from captionry.training.calibration import compute_confidence_auc
from support.factories import build_bundle, train_plan

GENERIC_TOKEN = 7


def sample_captions(count, seed, noise=0.5):
    """CIDEr rises with the log-probability and one feature, and is low wherever `GENERIC_TOKEN` occurs."""
    torch.manual_seed(seed)
    pooled = torch.randn(count, 8)
    token_ids = torch.randint(4, 20, (count, 6))
    log_probabilities = -5 * torch.rand(count)
    is_generic = (token_ids == GENERIC_TOKEN).any(1)
    cider = 0.2 * log_probabilities + pooled[:, 0] - 2 * is_generic + noise * torch.randn(count)
    return pooled, token_ids, log_probabilities, cider


def test_confidence_is_calibrated_on_held_out_captions():
    model = ConfidenceModel(20, 8)
    model.fit(*sample_captions(2000, seed=0))
    pooled, token_ids, log_probabilities, cider = sample_captions(4000, seed=1)
    confidences = model(pooled, token_ids[:, None], log_probabilities[:, None])[:, 0]
    assert compute_confidence_auc(confidences.numpy(), cider.numpy()) > 0.9
    assert compute_confidence_auc(log_probabilities.numpy(), cider.numpy()) < 0.7
    is_above_quantile = (cider > cider.quantile(0.25)).float()
    for indices in confidences.argsort().chunk(4):
        expected = float(is_above_quantile[indices].mean())
        assert float(confidences[indices].mean()) == pytest.approx(expected, abs=0.05)

    padded = torch.nn.functional.pad(token_ids, (0, 3), value=PAD)
    torch.testing.assert_close(model(pooled, padded[:, None], log_probabilities[:, None])[:, 0], confidences)


def test_reported_auc_is_not_inflated_by_overfitting():
    _, token_ids, log_probabilities, cider = sample_captions(300, seed=0, noise=1000)
    confidences = ConfidenceModel(20, 600).fit(torch.randn(300, 600), token_ids, log_probabilities, cider)
    assert compute_confidence_auc(confidences.numpy(), cider.numpy()) < 0.62


def test_identical_captions_give_finite_confidence():
    model = ConfidenceModel(20, 8)
    pooled = torch.ones(60, 8)
    token_ids = torch.full((60, 3), 5)
    log_probabilities = torch.full((60,), -1.0)
    confidences = model.fit(pooled, token_ids, log_probabilities, torch.zeros(60))
    assert compute_confidence_auc(confidences.numpy(), np.zeros(60)) is None
    assert 0 <= float(model(pooled, token_ids[:, None], log_probabilities[:, None]).max()) < 0.1


@pytest.mark.parametrize("overrides", [{"members": 2}, {"text.vocabulary": "subwords"}], ids=str)
def test_bundle_stores_confidence_fitted_on_validation(tmp_path, monkeypatch, overrides):
    overrides = overrides | {"gan.epochs": 0, "mle.epochs": 6}
    uncalibrated = train_plan(tmp_path, overrides)
    assert build_bundle(uncalibrated).confidence is None
    monkeypatch.setattr(plan_module, "MIN_CALIBRATION_IMAGES", 10)
    assert not uncalibrated.is_done()

    plan = train_plan(tmp_path, overrides)
    build_bundle(plan).save(Location.from_uri(tmp_path / "model"))
    model = Ensemble.load(tmp_path / "model")
    features = plan.splits["val"].features.read(range(17))
    token_ids, log_probabilities = decode_candidates(model.decoder, features, plan.recipe.decoding, 12, 1)
    confidences = model.confidence(features.pooled, token_ids, log_probabilities)
    assert float(confidences.mean()) == pytest.approx(0.72, abs=0.1)
    assert confidences.std() > 0
    assert Ensemble([Bundle.load(tmp_path / "model")] * 2).confidence is None
