"""Training through every phase on toy data, up to the report and the bundle."""

import re
from dataclasses import replace

import pytest

from captionry.bundle import Bundle
from captionry.data import ExampleTable
from captionry.decoding import decode
from captionry.metrics.image_statistics import PerImageStatistics
from captionry.models import GENERATORS
from captionry.pipeline.plan import get_best_metrics
from captionry.pipeline.runner import StageRunner
from captionry.report.formatting import describe_selection
from captionry.training.distributed import DistributedContext
from support.factories import CPU, build_bundle, build_toy_data, build_toy_plan, build_toy_report, train_plan


def get_animal(example):
    return re.search("dog|cat|horse|bird", example.captions[0])[0]


@pytest.mark.parametrize("kind", GENERATORS)
def test_generator_learns_through_all_phases(tmp_path, kind):
    overrides = {"mle.epochs": 30, "discriminator.epochs": 30, "discriminator.learning_rate": 1e-2}
    plan = train_plan(tmp_path, overrides | {"generator.kind": kind})
    report, dataset = build_toy_report(plan, tmp_path)
    captions = plan.list_predictions()[-1].stage.read_result()["captions"]
    pairs = zip(dataset.split("test"), captions, strict=True)
    assert sum(get_animal(example) in caption for example, caption in pairs) >= 11
    assert get_best_metrics(plan.phases["discriminator"])["AUC_wrong"] > 0.75

    # Validation on token ids must agree with pycocoevalcap on the saved text.
    for phase in ("mle", "gan"):
        metrics = get_best_metrics(plan.phases[phase])
        scores_by_method = report["validation"][phase]
        if kind == "text-guided":  # the report scores the bundle's guidance, which is selected by voting
            references = list(dataset.split("val").iterate_column("captions"))
            statistics = PerImageStatistics(plan.phases[phase].read_captions(), references)
            assert statistics.compute_scores()["CIDEr"] == pytest.approx(metrics["CIDEr"], rel=1e-4)
        else:
            assert scores_by_method["beam"]["CIDEr"] == pytest.approx(metrics["CIDEr"], rel=1e-4)
            assert scores_by_method["greedy"]["CIDEr"] == pytest.approx(metrics["greedy_CIDEr"], rel=1e-4)


@pytest.mark.parametrize(
    ("vocabulary", "template", "expected_template"),
    [
        ("subwords", "Acme USB-C {}, 500ml.", "Acme USB-C {}, 500ml."),
        ("words", "一只{}在跑。", "一只{}在跑"),
        ("words", "Un {} près de l\u2019eau, كَلْب कुत्ता।", "un {} près de l'eau كَلْب कुत्ता"),
    ],
)
def test_any_script_is_scored_by_words_and_reproduced_by_bundle(tmp_path, vocabulary, template, expected_template):
    def apply_template(dataset):
        examples = ExampleTable.from_rows(
            example._replace(captions=[template.format(get_animal(example))]) for example in dataset.examples
        )
        return replace(dataset, examples=examples)

    plan = build_toy_plan(tmp_path, {"text.vocabulary": vocabulary, "mle.epochs": 20}, apply_template)
    StageRunner(plan, DistributedContext(CPU)).run()
    dataset = apply_template(build_toy_data(plan.store)[0])
    report, _ = build_toy_report(plan, tmp_path, dataset)
    expected_cider = get_best_metrics(plan.phases["mle"])["CIDEr"]
    assert report["validation"]["mle"]["beam"]["CIDEr"] == pytest.approx(expected_cider, rel=1e-4)

    build_bundle(plan).save(plan.store / "model")
    bundle = Bundle.load(tmp_path)
    examples = dataset.split("val")
    features = plan.splits["val"].features.read(range(len(examples)))
    token_ids = decode(bundle.generator, features, plan.recipe.decoding, 12)
    pairs = zip(map(bundle.vocabulary.to_text, token_ids.tolist()), examples, strict=True)
    assert sum(caption == expected_template.format(get_animal(example)) for caption, example in pairs) >= 14


def test_gan_phase_with_lower_cider_is_not_selected(tmp_path):
    plan = train_plan(tmp_path, {"mle.epochs": 10, "gan.learning_rate": 1})
    report, _ = build_toy_report(plan, tmp_path)
    assert report["selected"]["phase"] == "mle"
    assert report["scores"]["val"] == report["validation"]["mle"]["beam"] != report["validation"]["gan"]["beam"]
    assert "did not beat it" in describe_selection(report)
