"""report.html in a real browser, and the content of a report that is built from a trained plan."""

import json
import logging
import pickle

import pytest
import torch

from captionry import CaptionryError
from captionry.report.builder import build_report, select_gallery_captions
from captionry.report.gallery import compute_attention_overlays, get_gallery_captions, render_thumbnails
from captionry.report.page import render_page
from captionry.report.runs import list_runs
from captionry.storage.paths import Location
from support.factories import (
    SPEC,
    build_bundle,
    build_noise_image,
    build_random_features,
    build_toy_data,
    build_toy_generator,
    edit_split,
    train_plan,
)

MARKUP = '"><img src=x onerror=alert(1)><script>alert(2)</script>{{ 7 * 7 }}'
GALLERY_SIZE = 16


def score_plan(plan, dataset=None):
    dataset = dataset or build_toy_data(plan.store)[0]
    return build_report(plan, dataset, SPEC, plan.store / "predictions")


def write_page(directory, overrides):
    """Return a report and the URL of its page. The names and captions of the validation images contain markup."""
    plan = train_plan(directory, overrides)

    def add_markup(example):
        build_noise_image(300, 200, example.image_id).save(directory / example.path)
        captions = [example.captions[0] + MARKUP, *example.captions[1:]]
        return example._replace(path=str(directory / example.path), image=MARKUP + example.image, captions=captions)

    dataset = edit_split(build_toy_data(Location.from_uri(directory))[0], "val", add_markup)
    report = score_plan(plan, dataset)
    captions = get_gallery_captions(report, dataset)
    overlays = compute_attention_overlays(build_bundle(plan), plan.splits["val"].features, captions)
    (directory / "report.html").write_text(render_page(report, render_thumbnails(report, dataset, SPEC, overlays)))
    return report, (directory / "report.html").as_uri()


def test_page_is_self_contained_and_escapes_markup(tmp_path, browser):
    report, url = write_page(tmp_path, {"mle.epochs": 5})
    requested_urls = []
    browser.on("request", lambda request: requested_urls.append(request.url))
    browser.goto(url)
    assert [address for address in requested_urls if not address.startswith("data:")] == [url]
    assert browser.locator("script, [onerror]").count() == 0
    assert browser.inner_text("body").count(MARKUP) == 2 * len(report.examples) == 2 * GALLERY_SIZE
    assert browser.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert browser.evaluate("document.documentElement.scrollWidth") <= 375
    assert browser.locator("svg").count() == 5
    assert browser.locator("svg").first.locator(".line1 circle").count() == 5 + 2
    assert f"{100 * report.gan_effect['CIDEr'].difference:+.1f}" in browser.inner_text("body")

    assert browser.locator(".overlay:visible").count() == 0
    browser.check("#attention")
    assert browser.locator(".overlay:visible").count() == GALLERY_SIZE
    figure = browser.locator("figure:has(.word)").first
    figure.locator(".word.at1").hover()
    assert figure.locator(".overlay:visible").get_attribute("class") == "overlay at1"


@pytest.mark.parametrize(("kind", "overlay_count"), [("rnn", 0), ("text-guided", GALLERY_SIZE)])
def test_page_shows_attention_only_if_the_model_has_it(tmp_path, browser, kind, overlay_count):
    _, url = write_page(tmp_path, {"generator.kind": kind, "gan.epochs": 0})
    browser.goto(url)
    assert browser.locator(".overlay").count() == overlay_count
    assert browser.locator("#attention").count() == bool(overlay_count)


def test_gallery_is_ranked_by_per_image_cider(tmp_path):
    examples = score_plan(train_plan(tmp_path)).examples
    scores = {"best": [], "worst": [], "random": []}
    for example in examples:
        scores[example.group].append(example.CIDEr)
    assert min(scores["best"]) >= max(scores["random"]) >= min(scores["random"]) >= max(scores["worst"])
    assert max(scores["best"]) > min(scores["worst"])
    assert len({example.image for example in examples}) == len(examples)
    assert all(list(example.captions) == ["mle", "gan"] for example in examples)


@pytest.mark.parametrize("member_count", [1, 2])
def test_attention_from_a_pickled_plan_matches_the_reports_gallery(tmp_path, member_count):
    """On a cluster, a worker receives the plan and computes the attention maps before the report exists."""
    plan = train_plan(tmp_path, {"members": member_count, "gan.epochs": 0})
    dataset, _ = build_toy_data(plan.store)
    captions = select_gallery_captions(plan, dataset)
    assert captions == get_gallery_captions(score_plan(plan), dataset)

    expected = compute_attention_overlays(build_bundle(plan), plan.splits["val"].features, captions)
    worker_plan = pickle.loads(pickle.dumps(plan))
    actual = compute_attention_overlays(build_bundle(worker_plan), worker_plan.splits["val"].features, captions)
    assert len(expected) == GALLERY_SIZE
    assert actual == expected


@torch.no_grad()
def test_transformer_attention_maps_equal_its_cross_attention_weights():
    generator = build_toy_generator("transformer", 9).eval()
    captions = torch.randint(4, 9, (3, 5))
    context = generator.encode_inputs(build_random_features(3))
    attend = generator._attend
    recorded_weights = []

    def record_weights(queries, keys_values, mask=None):
        if any(keys_values is image for image in context):
            # With one-hot values, the output is the mean weight over the heads.
            values = torch.eye(5)[:, None].expand(5, 16, 5)
            keys = keys_values[..., :16]
            outputs = [attend(queries, torch.cat([keys, values[..., cell].expand_as(keys)], -1)) for cell in range(5)]
            recorded_weights.append(torch.stack([output.mean(-1) for output in outputs], -1))
        return attend(queries, keys_values, mask)

    generator._attend = record_weights
    maps = generator.compute_attention_maps(context, captions)
    torch.testing.assert_close(maps, torch.cat(recorded_weights, 1).view(3, 5, 2, 5).mean(2)[..., 1:])


def test_runs_are_ranked_within_their_data_and_show_differing_settings(tmp_path, caplog):
    reports = {
        name: score_plan(train_plan(tmp_path, {"mle.epochs": epochs})).to_dict()
        for name, epochs in [("a", 1), ("deep/b", 10), ("z", 10)]
    }
    reports["z"]["details"]["val"]["references"] = "other"
    reports["y"] = {"unrelated": "content"}
    for name, report in reports.items():
        (tmp_path / "runs" / name).mkdir(parents=True)
        (tmp_path / "runs" / name / "report.json").write_text(json.dumps(report))
    with caplog.at_level(logging.INFO, "captionry"):
        summaries = list_runs([tmp_path / "runs", tmp_path / "runs" / "a"])
    assert [(summary.run[-1], summary.data, summary.settings) for summary in summaries] == [
        ("b", 1, {"mle.epochs": 10}),
        ("a", 1, {"mle.epochs": 1}),
        ("z", 2, {"mle.epochs": 10}),
    ]
    assert "y/report.json is not the report of a run" in caplog.text
    with pytest.raises(CaptionryError, match="no finished run"):
        list_runs([tmp_path / "stages"])
