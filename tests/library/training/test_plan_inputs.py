"""How the recipe and the dataset determine stage keys, the worker limit and the validation split."""

import pytest

from captionry import CaptionryError
from captionry.pipeline.plan import get_max_workers
from captionry.storage.paths import Location
from support.factories import build_toy_data, build_toy_plan, edit_split


@pytest.mark.parametrize(
    ("overrides", "edited_split", "expected_phases"),
    [
        ({"gan.lambda": 0.7}, None, ["gan"]),
        ({"discriminator.width": 8}, None, ["discriminator", "gan"]),
        ({"discriminator.kind": "cnn"}, None, ["discriminator", "gan"]),
        ({"mle.epochs": 3}, None, ["mle", "discriminator", "gan"]),
        ({"seed": 1}, None, ["mle", "discriminator", "gan"]),
        ({"workers": 2, "checkpoint_seconds": 5}, None, []),
        ({}, "train", ["mle", "discriminator", "gan"]),
        ({}, "val", ["mle", "discriminator", "gan"]),
        ({}, "test", []),
    ],
)
def test_change_invalidates_only_dependent_stages(tmp_path, overrides, edited_split, expected_phases):
    def add_caption(dataset):
        return edit_split(
            dataset, edited_split, lambda example: example._replace(captions=[*example.captions, "unicorn"])
        )

    before = build_toy_plan(tmp_path)
    after = build_toy_plan(tmp_path, overrides, add_caption if edited_split else None)
    assert [phase for phase, stage in after.phases.items() if stage != before.phases[phase]] == expected_phases


def test_worker_count_above_min_batch_size_raises(tmp_path):
    with pytest.raises(CaptionryError, match="the 10 images of the smallest batch"):
        get_max_workers(build_toy_plan(tmp_path, {"workers": 11}).recipe, 50)


def test_validation_limit_selects_nested_subsets_of_val_split_only(tmp_path):
    dataset = build_toy_data(Location.from_uri(tmp_path))[0]
    smaller = dataset.with_validation_limit(5)
    larger = dataset.with_validation_limit(9)
    assert [len(smaller.split(split)) for split in ("train", "val", "test")] == [50, 5, 13]
    assert {example.image for example in smaller.split("val")} < {example.image for example in larger.split("val")}
    assert smaller.notes == ["Validating on 5 of the 17 val images."]
    assert smaller.describe_unusable_images() == []
    assert dataset.with_validation_limit(17) is dataset
