from dataclasses import replace

import pytest
import torch

from captionry import CaptionryError
from captionry.bundle import Bundle
from captionry.config.sections import DecodingSettings
from captionry.decoding import GREEDY, decode
from captionry.encoders.features import Features
from captionry.inference.ensemble import Ensemble
from captionry.recipe import load_recipe
from captionry.report.page import render_page
from captionry.storage.paths import Location
from captionry.text.subwords import Subwords
from captionry.text.vocabulary import END, FIRST_WORD, START, UNKNOWN, Vocabulary
from captionry.training.callbacks import ForwardingCallback, MetricsEvent
from support.factories import (
    SHAPE,
    SPEC,
    build_bundle,
    build_random_features,
    build_toy_generator,
    build_toy_report,
    train_plan,
)


def build_member(kind, words, encoder_checksum="0"):
    generator = build_toy_generator(kind, FIRST_WORD + len(words)).eval().requires_grad_(False)
    for parameter in generator.parameters():
        parameter *= 4  # larger weights make the captions depend on the image
    spec = SPEC.model_copy(update={"checksum": encoder_checksum})
    return Bundle(generator, Vocabulary(list(words)), load_recipe(), spec, SHAPE, {})


def decode_captions(model, features, settings):
    return list(map(model.vocabulary.to_text, decode(model.decoder, features, settings, 8).tolist()))


def compute_next_word_probabilities(decoder, vocabulary, features, prefix):
    """Return each word's probability after `prefix`, [images]. The end token has the key ""."""
    context = decoder.encode_inputs(features)
    state = []
    word_ids = vocabulary.get_ids_by_token()
    for token_id in [START, *(word_ids.get(word, UNKNOWN) for word in prefix)]:
        logits, state = decoder.decode_step(context, state, torch.full((len(features.pooled), 1), token_id))
    probabilities = logits[:, 0].softmax(-1)
    return {word: probabilities[:, token_id] for word, token_id in (word_ids | {"": END}).items()}


def test_distribution_is_mean_of_members_with_different_vocabularies_and_encoders():
    members = [build_member("transformer", "abc"), build_member("rnn", "dcb", "1"), build_member("text-guided", "ae")]
    model = Ensemble(members)
    assert len(model.encoders) == 2
    first_features = build_random_features(5)
    second_features = build_random_features(5, seed=1)
    member_distributions = [
        compute_next_word_probabilities(bundle.generator, bundle.vocabulary, features, "dab")
        for bundle, features in zip(members, [first_features, second_features, first_features], strict=True)
    ]
    joined_features = model.join_features([first_features, second_features])
    actual = compute_next_word_probabilities(model.decoder, model.vocabulary, joined_features, "dab")
    assert set(actual) == {"", *"abcde"}
    for word, probabilities in actual.items():
        expected = sum(distribution.get(word, 0) for distribution in member_distributions) / 3
        torch.testing.assert_close(probabilities, expected)


@pytest.mark.parametrize("settings", [GREEDY, DecodingSettings(), DecodingSettings(rerank=True)], ids=str)
def test_ensemble_of_copies_matches_single_model(settings):
    bundle = build_member("text-guided", "abcde")
    features = build_random_features(20)
    expected = decode_captions(Ensemble([bundle]), features, settings)
    assert len(set(expected)) > 2
    assert decode_captions(Ensemble([bundle, replace(bundle)]), features, settings) == expected


@pytest.mark.parametrize("settings", [DecodingSettings(rerank=True), DecodingSettings(method="sample")], ids=str)
def test_caption_is_independent_of_batch(settings):
    model = Ensemble([build_member("rnn", "dcb", "1"), build_member("text-guided", "aeb")])
    features = model.join_features([build_random_features(9), build_random_features(9, seed=1)])
    expected = [
        decode_captions(model, Features(pooled[None], grid[None]), settings)[0]
        for pooled, grid in zip(features.pooled, features.grid, strict=True)
    ]
    assert decode_captions(model, features, settings) == expected


def test_invalid_arguments_are_rejected():
    with pytest.raises(CaptionryError, match="a text-guided"):
        Ensemble([build_member("rnn", "ab")]).resolve_options({"rerank": True})
    with pytest.raises(CaptionryError, match="one for each, not 2"):
        Ensemble.load(["a", "b", "c"], ["x", "y"])
    with pytest.raises(CaptionryError, match="at least one model"):
        Ensemble.load([])


def test_subword_members_require_identical_vocabularies():
    def build_subword_member(pieces):
        return replace(build_member("transformer", pieces), vocabulary=Subwords(pieces))

    model = Ensemble([build_subword_member(["\u2581US", "B"])] * 2)
    assert model.vocabulary.to_text([FIRST_WORD, FIRST_WORD + 1]) == "USB"
    with pytest.raises(CaptionryError, match="one vocabulary"):
        Ensemble([build_subword_member(["\u2581US", "B"]), build_subword_member(["\u2581U", "SB"])])


def test_multi_member_recipe_matches_ensemble_of_consecutive_seeds(tmp_path):
    first_plan = train_plan(tmp_path)
    events = []
    plan = train_plan(tmp_path, {"members": 2}, callback=ForwardingCallback(events.append))
    trained_phases = {event.phase for event in events if isinstance(event, MetricsEvent)}
    assert trained_phases == {f"member-2/{phase}" for phase in plan.phases}
    second_plan = train_plan(tmp_path, {"seed": 1})
    assert second_plan.phases == plan.other_members[0].phases
    assert second_plan.phases != first_plan.phases

    build_bundle(plan).save(Location.from_uri(tmp_path / "model"))
    model = Ensemble.load(tmp_path / "model")
    features = plan.splits["test"].features.read(range(13))
    first_distribution, second_distribution = (
        compute_next_word_probabilities(build_bundle(member_plan).generator, plan.vocabulary, features, ["a"])
        for member_plan in (first_plan, second_plan)
    )
    expected = {word: (first_distribution[word] + second_distribution[word]) / 2 for word in first_distribution}
    actual = compute_next_word_probabilities(model.decoder, model.vocabulary, features, ["a"])
    torch.testing.assert_close(actual, expected)
    token_ids = decode(model.decoder, features, plan.recipe.decoding, plan.recipe.text.max_length).tolist()
    assert plan.list_predictions()[-1].stage.read_result()["captions"] == list(map(model.vocabulary.to_text, token_ids))

    report, _ = build_toy_report(plan, tmp_path)
    assert report["scores"]["val"] == report["validation"]["ensemble"]["beam"]
    assert "an ensemble of 2 generators" in render_page(report, {})
    (tmp_path / "model" / "weights-2.safetensors").unlink()
    with pytest.raises(CaptionryError, match="incomplete"):
        Ensemble.load(tmp_path / "model")
