"""Generated splits keep identical images, and the images of a group, in one split."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from captionry import CaptionryError
from captionry.config.sections import DataSettings, TextSettings
from captionry.data import SPLITS, digests, duplicates, read_captions, read_dataset
from captionry.storage.paths import Location
from captionry.text.lexicon import Lexicon
from support.layouts import encode_csv, write_files

GROUPED_SETTINGS = DataSettings(group_column="sku")


def write_dataset(directory, contents, groups=None, splits=None):
    """Write an image for each integer in `contents`. All files have the same size, so duplicates require hashing."""
    empty_column = [""] * len(contents)
    rows = [("image", "caption", "sku", "split")]
    for index, (group, split) in enumerate(zip(groups or empty_column, splits or empty_column, strict=True)):
        rows.append((f"{index}.jpg", f"thing {index}", group, split))
    images = {f"{index}.jpg": f"{content:09}" for index, content in enumerate(contents)}
    return write_files(directory, images | {"x.csv": encode_csv(rows)})


def get_splits_by_index(dataset):
    return {int(example.image.removesuffix(".jpg")): example.split for example in dataset.examples}


def get_split_sizes(dataset):
    return [len(dataset.split(split)) for split in SPLITS]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), min_size=1, max_size=40))
def test_linked_images_share_a_split(tmp_path_factory, rows):
    contents, groups = zip(*rows, strict=True)
    directory = write_dataset(tmp_path_factory.mktemp("linked"), contents, groups)
    splits = get_splits_by_index(read_dataset(directory, GROUPED_SETTINGS))
    assert len(splits) == len(rows)
    for values in (contents, groups):
        assert len({(value, splits[index]) for index, value in enumerate(values)}) == len(set(values))


def test_duplicated_dataset_gets_default_split_sizes(tmp_path):
    dataset = read_dataset(write_dataset(tmp_path, [index // 2 for index in range(100)]), DataSettings())
    assert get_split_sizes(dataset) == [80, 10, 10]
    assert get_splits_by_index(read_captions(tmp_path, DataSettings())) == get_splits_by_index(dataset)


def test_oversized_duplicate_group_is_assigned_to_train(tmp_path):
    directory = write_dataset(tmp_path, [0] * 60 + list(range(1, 41)))
    splits = get_splits_by_index(read_dataset(directory, DataSettings()))
    assert {splits[index] for index in range(60)} == {"train"}
    assert list(splits.values()).count("test") == 10


def test_duplicate_of_official_test_image_is_not_assigned_to_train(tmp_path):
    dataset = read_dataset(write_dataset(tmp_path, [0, *range(20)], splits=["test"] + [""] * 20), DataSettings())
    assert [(entry.image, entry.reason) for entry in dataset.skipped] == [("1.jpg", "in no split")]


def test_second_read_uses_cached_digests(tmp_path, monkeypatch):
    directory = write_dataset(tmp_path / "data", [index // 2 for index in range(40)])
    store = Location.from_uri(tmp_path / "store")
    expected = get_splits_by_index(read_dataset(directory, DataSettings(), store=store))
    monkeypatch.delattr(digests, "read_bytes")
    assert get_splits_by_index(read_dataset(directory, DataSettings(), store=store)) == expected


def test_user_splits_are_kept_and_leaks_are_reported(tmp_path):
    directory = write_dataset(tmp_path, [0, 1, 0, 2, 1], "abcbe", ["train", "train", "val", "test", "train"])
    dataset = read_dataset(directory, GROUPED_SETTINGS)
    assert duplicates.find_cross_split_links(dataset.examples, dataset.image_root) == [
        {"why": "identical", "images": {"train": ["0.jpg"], "val": ["2.jpg"]}},
        {"why": "group", "images": {"train": ["1.jpg"], "test": ["3.jpg"]}},
    ]


def test_long_chain_is_one_connected_component():
    chain = np.random.default_rng(0).permutation(5000)
    links = duplicates.Links(np.concatenate([chain[:-1], chain[1:]]), np.tile(np.arange(4999), 2))
    assert duplicates.find_connected_components(5001, links).tolist() == [0] * 5000 + [5000]


def test_fifty_images_give_three_splits(tmp_path):
    dataset = read_dataset(write_dataset(tmp_path, range(50), "ab" * 25), DataSettings())
    assert get_split_sizes(dataset) == [40, 5, 5]
    assert Lexicon.build(dataset.iterate_training_captions(), TextSettings()).summary["coverage"] == 1


@pytest.mark.parametrize(
    ("data_settings", "empty_splits", "message"),
    [
        (GROUPED_SETTINGS, {"test"}, r"The test split .* Cannot generate the test split .* independent image groups"),
        (DataSettings(holdout_share=0), {"val", "test"}, r"The val split .* No val split .* data.holdout_share is 0"),
    ],
    ids=["two groups", "no holdout"],
)
def test_require_splits_reports_cause_without_notes(tmp_path, data_settings, empty_splits, message):
    dataset = read_dataset(write_dataset(tmp_path, range(50), "ab" * 25), data_settings)
    assert dataset.empty_split_causes.keys() == empty_splits
    with pytest.raises(CaptionryError, match=message):
        replace(dataset, notes=[]).require_splits(*SPLITS)


def test_require_splits_refers_to_inspect_if_images_were_skipped(tmp_path):
    dataset = read_dataset(write_dataset(tmp_path, range(50)), DataSettings())
    dataset = dataset.drop_images(dict.fromkeys(dataset.split("val").iterate_column("path"), "corrupted"))
    with pytest.raises(CaptionryError, match=r"The val split .* `captionry inspect`"):
        replace(dataset, notes=["No val split, according to a note."]).require_splits(*SPLITS)
