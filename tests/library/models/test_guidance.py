"""Tests the text-guided generator's attribute head, index and reranking."""

import numpy as np
import pytest
import torch
from pycocoevalcap.cider.cider import Cider

from captionry.bundle import Bundle
from captionry.config.generators import TextGuidedSettings
from captionry.config.sections import DecodingSettings
from captionry.decoding import decode
from captionry.encoders.features import Features
from captionry.encoders.text_encoder import TextEncoder
from captionry.metrics.token_scores import CiderD
from captionry.models.base import BatchMetadata
from captionry.pipeline.plan import get_best_metrics
from captionry.storage.paths import Location
from captionry.text.tokenizer import tokenize
from captionry.text.vocabulary import PAD, mask_end_token
from captionry.training.objectives.attributes import compute_mean_average_precision
from support.factories import (
    CPU,
    beam_search,
    build_bundle,
    build_random_features,
    build_toy_data,
    build_toy_generator,
    build_toy_plan,
    train_plan,
)

OVERRIDES = {"generator.kind": "text-guided", "mle.epochs": 10, "gan.epochs": 0}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return train_plan(tmp_path_factory.mktemp("guided"), OVERRIDES)


@pytest.fixture
def generator(plan):
    return plan.load_generator("mle").requires_grad_(False)


def test_pairwise_cider_matches_pycocoevalcap():
    groups = torch.randint(4, 9, (12, 3, 9), generator=torch.Generator().manual_seed(0))  # with many repeated words
    groups[torch.arange(9) > torch.randint(9, (12, 3, 1))] = PAD
    cider = CiderD([groups])
    captions = groups.flatten(0, 1).numpy()

    def format_caption(caption):
        return " ".join(str(token) for token in caption.tolist() if token != PAD)

    references = {index: [format_caption(caption) for caption in group] for index, group in enumerate(groups)}
    _, expected = Cider().compute_score(references, {index: [format_caption(captions[0])] for index in references})
    np.testing.assert_allclose(
        cider.compute_pairwise_scores(captions[:1], captions).reshape(12, 3).mean(1), expected, atol=1e-5
    )
    off_diagonal = ~np.eye(36, dtype=bool)
    np.testing.assert_allclose(
        cider.compute_pairwise_scores(captions)[off_diagonal],
        cider.compute_pairwise_scores(captions, captions)[off_diagonal],
        atol=1e-5,
    )


def test_index_contains_exactly_the_training_captions(plan, generator):
    dataset, _ = build_toy_data(plan.store)
    vocabulary = plan.splits["train"].captions.words
    indexed_texts = [
        [vocabulary.to_text(caption) for caption in image_captions if caption[0] != PAD]
        for image_captions in generator.guide.captions.tolist()
    ]
    assert indexed_texts == [example.captions for example in dataset.split("train")]


def test_guidance_excludes_query_image_despite_feature_noise(plan, generator):
    guide = generator.guide
    features = plan.splits["train"].features.read(range(50))
    noisy_features = Features(features.pooled * (1 + 0.02 * torch.randn(50, 12)), features.grid)
    exact_ids = guide.select_guidance(guide.find_neighbours(features))
    noisy_ids = guide.select_guidance(guide.find_neighbours(noisy_features))
    for caption_ids in (guide.known, exact_ids, noisy_ids):
        assert (caption_ids >= 0).all()
        assert (caption_ids // guide.captions.shape[1] != torch.arange(50)[:, None]).all()


def test_index_of_only_duplicates_decodes_without_guidance():
    generator = build_toy_generator("text-guided", 9).eval()
    features = build_random_features(1)
    guide = generator.guide
    keys, signatures = guide.compute_descriptors(features)
    guide.load_state_dict(guide.state_dict() | {"keys": keys.repeat(30, 1), "sketches": signatures.repeat(30, 1)})
    assert guide.find_neighbours(features) == [()]
    assert not guide.get_sentence_vectors(guide.select_guidance([()])[:, 0]).any()
    assert (decode(generator, features, DecodingSettings(rerank=True), 5) != PAD).any()


def test_guidance_has_highest_consensus_in_pool(plan, generator):
    guide = generator.guide
    cider = CiderD([guide.captions])
    neighbours = guide.find_neighbours(plan.splits["val"].features.read(range(17)))
    for image_indices, caption_ids in zip(neighbours, guide.select_guidance(neighbours), strict=True):
        pool = guide.captions[list(image_indices)].flatten(0, 1)
        pool = pool[pool[:, 0] != PAD]
        scores = torch.tensor(
            [[cider(caption[None, None], reference[None, None]) for reference in pool] for caption in pool]
        )
        consensus = scores.fill_diagonal_(0).topk(5).values.sum(1)
        consensus_by_tokens = dict(zip(map(tuple, pool.tolist()), consensus.tolist(), strict=True))
        selected_captions = guide.captions.flatten(0, 1)[caption_ids].tolist()
        actual = [consensus_by_tokens[tuple(caption)] for caption in selected_captions]
        assert actual == pytest.approx(consensus.topk(3).values.tolist(), abs=1e-4)


def test_guidance_mentions_the_depicted_animal(plan, generator):
    assert get_best_metrics(plan.phases["attributes"])["mAP"] > 0.5
    guide = generator.guide
    vocabulary = plan.splits["train"].captions.words
    dataset, _ = build_toy_data(plan.store)
    caption_ids = guide.select_guidance(guide.find_neighbours(plan.splits["val"].features.read(range(17))))[:, 0]
    match_count = 0
    for caption, example in zip(guide.captions.flatten(0, 1)[caption_ids].tolist(), dataset.split("val"), strict=True):
        shared_words = set(vocabulary.to_text(caption).split()) & set(tokenize(example.captions[0]))
        if shared_words & {"dog", "cat", "horse", "bird"}:
            match_count += 1
    assert match_count >= 13


def test_draw_selects_guidance_and_changes_attention(plan, generator):
    features = plan.splits["train"].features.read(range(50))
    image_indices = torch.arange(50)
    first_context = generator.encode_training_inputs(features, BatchMetadata(image_indices, torch.zeros(50)))
    last_context = generator.encode_training_inputs(features, BatchMetadata(image_indices, torch.full([50], 0.99)))
    torch.testing.assert_close(first_context, generator.encode_inputs(features))
    assert not torch.allclose(first_context[-1], last_context[-1])
    entropy = torch.distributions.Categorical(generator.compute_attention_maps(first_context, None)[:, 0]).entropy()
    torch.testing.assert_close(generator.compute_auxiliary_loss(first_context), -0.002 * entropy)


def test_reranking_selects_candidate_with_highest_consensus():
    generator = build_toy_generator("text-guided", 9).eval().requires_grad_(False)
    for parameter in generator.parameters():
        parameter *= 5
    features = build_random_features(16)
    guide = generator.guide
    neighbours = guide.find_neighbours(features)
    contexts = generator.get_rerank_candidates(features).contexts
    candidates = [beam_search(generator, context, 6, 3, 0.7) for context in contexts]
    candidate_scores = guide.compute_consensus(neighbours, mask_end_token(torch.stack(candidates, 1)))
    reranked = decode(generator, features, DecodingSettings(rerank=True), 6)
    reranked_scores = guide.compute_consensus(neighbours, mask_end_token(reranked[:, None]))[:, 0]
    torch.testing.assert_close(reranked_scores, candidate_scores.amax(1))
    assert torch.equal(decode(generator, features, DecodingSettings(), 6), candidates[0])
    assert not torch.equal(reranked, candidates[0])


def test_bundle_round_trip_preserves_index(plan, tmp_path):
    build_bundle(plan).save(Location.from_uri(tmp_path))
    bundle = Bundle.load(tmp_path)
    tokens = decode(bundle.generator, plan.splits["test"].features.read(range(13)), bundle.recipe.decoding, 12)
    captions = [bundle.vocabulary.to_text(caption) for caption in tokens.tolist()]
    assert captions == plan.list_predictions()[-1].stage.read_result()["captions"]


@pytest.mark.parametrize(
    ("change", "expected_names"),
    [
        ({"decoding.rerank": True}, set()),
        ({"generator.width": 8}, {"mle"}),
        ({"generator.neighbours": 7}, {"index", "mle"}),
        ({"attributes.epochs": 3}, {"attributes", "index", "mle"}),
        ({"generator.sentence_width": 4}, {"sentences", "index", "mle"}),
    ],
)
def test_setting_invalidates_only_dependent_stages(change, expected_names, tmp_path):
    original_plan = build_toy_plan(tmp_path, OVERRIDES)
    changed_plan = build_toy_plan(tmp_path, OVERRIDES | change)
    original_stages = original_plan.phases | original_plan.auxiliary_stages
    changed_stages = changed_plan.phases | changed_plan.auxiliary_stages
    assert {name for name, stage in changed_stages.items() if stage != original_stages[name]} == expected_names


def test_mean_average_precision_skips_attributes_without_positives():
    scores = torch.tensor([[3.0, 1, 0], [2, 2, 0], [1, 3, 0]])
    targets = torch.tensor([[1.0, 0, 0], [0, 1, 0], [1, 0, 0]])
    assert compute_mean_average_precision(scores, targets) == pytest.approx(((1 + 2 / 3) / 2 + 1 / 2) / 2)


def test_default_sentence_encoder_matches_paraphrases_independently_of_batch():
    encoder = TextEncoder.resolve(TextGuidedSettings().sentence_encoder, None, "")
    texts = ["a puppy is running across a lawn", "two men play chess", "a dog runs on the grass", "two men play chess"]
    vectors = encoder.encode(texts, CPU)
    assert vectors[0] @ vectors[2] > 0.5
    assert vectors[0] @ vectors[1] < 0.2
    assert vectors[3] @ encoder.encode(texts[1:2], CPU)[0] > 0.999
