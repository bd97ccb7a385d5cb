"""A text-guided bundle contains the training captions only if its recipe reranks."""

import json
from collections import Counter

import pytest
import safetensors.torch
import torch

from captionry import CaptionryError
from captionry.decoding import decode
from captionry.inference.ensemble import Ensemble
from captionry.pipeline.runner import StageRunner
from captionry.report.page import render_page
from captionry.storage.paths import Location
from captionry.training.distributed import DistributedContext
from support.factories import CPU, build_bundle, build_toy_data, build_toy_plan, build_toy_report, edit_split

OVERRIDES = {"generator.kind": "text-guided", "mle.epochs": 3, "gan.epochs": 0, "members": 2}
PRIVATE_CAPTION = "today today bird some snow one"  # frequent words, in an order that no generator learns


def add_private_caption(dataset):
    def replace_captions(example):
        return example._replace(captions=[PRIVATE_CAPTION]) if example.image_id == 7 else example

    return edit_split(dataset, "train", replace_captions)


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """Map each value of `decoding.rerank` to a completed plan. The two plans share their trained phases."""
    directory = tmp_path_factory.mktemp("privacy")
    by_rerank = {}
    for rerank in (False, True):
        by_rerank[rerank] = build_toy_plan(directory, OVERRIDES | {"decoding.rerank": rerank}, add_private_caption)
        StageRunner(by_rerank[rerank], DistributedContext(CPU)).run()
    return by_rerank


@pytest.mark.parametrize("rerank", [False, True])
def test_bundle_contains_captions_only_if_recipe_reranks(plans, tmp_path, rerank):
    plan = plans[rerank]
    build_bundle(plan).save(Location.from_uri(tmp_path))
    ids = plan.vocabulary.get_ids_by_token()
    token_bytes = torch.tensor([ids[word] for word in PRIVATE_CAPTION.split()], dtype=torch.int32).numpy().tobytes()
    for name in ("weights.safetensors", "weights-2.safetensors"):
        assert (token_bytes in (tmp_path / name).read_bytes()) == rerank
        tensors = safetensors.torch.load_file(tmp_path / name)
        integer_tensors = {key for key, tensor in tensors.items() if not tensor.is_floating_point()}
        assert integer_tensors == ({"guide.known", "guide.captions"} if rerank else {"guide.known"})
    assert not any(PRIVATE_CAPTION.encode() in file.read_bytes() for file in tmp_path.iterdir())
    assert json.loads((tmp_path / "bundle.json").read_text())["format_version"] == (1 if rerank else 2)

    model = Ensemble.load(tmp_path)
    tokens = decode(model.decoder, plan.splits["test"].features.read(range(13)), model.resolve_options({}), 12)
    captions = [model.vocabulary.to_text(caption) for caption in tokens.tolist()]
    assert captions == plan.list_predictions()[-1].stage.read_result()["captions"]


def test_report_contains_no_training_caption(plans, tmp_path):
    plan = plans[False]
    report, _ = build_toy_report(plan, tmp_path, add_private_caption(build_toy_data(plan.store)[0]))
    assert PRIVATE_CAPTION not in json.dumps(report) + render_page(report, {})


def test_rerank_without_captions_names_the_setting(plans):
    assert plans[False].phases == plans[True].phases  # the message promises that nothing is retrained
    with pytest.raises(CaptionryError, match=r"--set decoding\.rerank=true"):
        Ensemble([build_bundle(plans[False])]).resolve_options({"rerank": True})


def test_guidance_without_captions_has_highest_vote_total_in_pool(plans):
    guide = plans[False].load_inference_generator("mle").guide
    captions_per_image = len(guide.sentences) // len(guide.keys)
    neighbours = guide.find_neighbours(plans[False].splits["val"].features.read(range(17)))
    for image_indices, selected_ids in zip(neighbours, guide.select_guidance(neighbours).tolist(), strict=True):
        votes = Counter()
        for image_index in image_indices:
            for rank, caption_id in enumerate(guide.known[image_index].tolist(), 1):
                if caption_id // captions_per_image in image_indices:
                    votes[caption_id] += 1 / rank
        assert votes[selected_ids[0]] == pytest.approx(max(votes.values(), default=0))
        assert {caption_id // captions_per_image for caption_id in selected_ids} <= set(image_indices)
    assert guide.select_guidance([()]).tolist() == [[-1] * 3]


def test_only_selectable_sentence_vectors_are_kept(plans):
    full = plans[False].load_generator("mle").guide
    reduced = plans[False].load_inference_generator("mle").guide
    assert reduced.sentences.any(dim=1).sum() < full.sentences.any(dim=1).sum()
    single_neighbours = [(index,) for index in range(50)]  # a single-image pool receives no votes
    selectable = torch.cat([full.known.flatten(), reduced.select_guidance(single_neighbours).flatten()])
    assert (selectable >= 0).all()
    assert torch.equal(reduced.get_sentence_vectors(selectable), full.get_sentence_vectors(selectable))
