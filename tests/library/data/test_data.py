"""Reading of Flickr and COCO datasets, and the `Dataset` and `ExampleTable` classes."""

import json
import os
import re
import shutil

import pytest

from captionry import CaptionryError
from captionry.config.sections import DataSettings
from captionry.data import Dataset, Example, ExampleTable, columns, read_captions, read_dataset
from captionry.data.check import find_unreadable_images
from captionry.storage.paths import Location
from captionry.utils.events import ignore_event
from support.factories import write_coco, write_flickr

SETTINGS = DataSettings()
OFFICIAL_SPLITS = {"train": range(5), "dev": [5, 6], "test": [7, 8]}


def read_rows(path, settings=SETTINGS, images=None):
    examples = read_dataset(path, settings, images).examples
    return [(example.image, example.captions, example.split) for example in examples]


def get_split_sizes(dataset):
    return [len(dataset.split(split)) for split in ("train", "val", "test")]


def test_flickr_preserves_official_splits_and_raw_captions(tmp_path):
    dataset = read_dataset(write_flickr(tmp_path, lists=OFFICIAL_SPLITS), SETTINGS)
    assert [example.image for example in dataset.split("val")] == ["5.jpg", "6.jpg"]
    assert dataset.examples[0].captions == ["A dog , number 0 of kind 0 .", "A dog , number 0 of kind 1 ."]
    assert dataset.summarize()["skipped"] == [{"image": "9.jpg", "reason": "in no split"}]
    assert dataset.notes == []


@pytest.mark.parametrize(
    "encode_text",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\n \n").encode(),
        lambda text: text.replace("\t", " ").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("\n", " \t\n").encode(),
        lambda text: re.sub(r"(?m)^(.*)\t(.*)$", r'"\1"\t"\2"', text).encode(),
    ],
)
def test_flickr_is_invariant_to_encoding_and_whitespace(tmp_path, encode_text):
    expected = read_rows(write_flickr(tmp_path, lists=OFFICIAL_SPLITS))
    for file in tmp_path.glob("*.txt"):
        file.write_bytes(encode_text(file.read_text()))
    assert read_rows(tmp_path) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"no id here\n", "line 21: expected"),
        (b"0.jpg#2\ta dog\ta remark\n", "a caption only"),
        (b"0.jpg#2\tcaf\xe9\n", "line 21: this is not UTF-8"),
    ],
)
def test_invalid_flickr_line_reports_line_number(tmp_path, line, message):
    with (write_flickr(tmp_path) / "Flickr8k.token.txt").open("ab") as file:
        file.write(line)
    with pytest.raises(CaptionryError, match=message):
        read_rows(tmp_path)


def test_flickr_caption_may_contain_hash_number(tmp_path):
    (write_flickr(tmp_path, 3) / "Flickr8k.token.txt").write_text("0.jpg#0 Player #12 runs\n")
    assert read_captions(tmp_path, SETTINGS).examples[0].captions == ["Player #12 runs"]


def test_image_in_two_split_lists_is_rejected(tmp_path):
    with pytest.raises(CaptionryError, match=r"1\.jpg is also in the train split"):
        read_rows(write_flickr(tmp_path, lists={"train": [0, 1], "dev": [1]}))


def test_coco_test_split_is_sampled_from_train(tmp_path):
    dataset = read_dataset(write_coco(tmp_path, train2017=range(30), val2017=range(30, 35)), SETTINGS)
    assert get_split_sizes(dataset) == [27, 5, 3]
    assert all(example.image_id < 30 for example in dataset.split("test"))
    assert dataset.notes == ["The test split is not official: 3 of the 30 train images, sampled with seed 0."]


def test_single_coco_split_generates_all_splits(tmp_path):
    dataset = read_dataset(write_coco(tmp_path, val2017=range(40)), SETTINGS)
    assert get_split_sizes(dataset) == [32, 4, 4]
    assert len(dataset.notes) == 3


def test_generated_splits_depend_only_on_seed_and_names(tmp_path):
    expected = read_rows(write_coco(tmp_path / "a", val2017=range(40)))
    assert read_rows(write_coco(tmp_path / "b", val2017=range(39, -1, -1))) == expected
    assert read_rows(tmp_path / "a", DataSettings(seed=1)) != expected
    assert read_rows(tmp_path / "a" / "annotations" / "captions_val2017.json") == expected


def test_images_argument_overrides_image_root(tmp_path):
    expected = read_rows(write_flickr(tmp_path / "text"))
    shutil.move(tmp_path / "text" / "Flicker8k_Dataset", tmp_path / "images")
    assert read_rows(tmp_path / "text", images=tmp_path / "images") == expected
    with pytest.raises(CaptionryError, match=r"10 of 10 images .* --images"):
        read_dataset(tmp_path / "text", SETTINGS).require_usable(SETTINGS)


def test_ambiguous_image_name_is_rejected(tmp_path):
    shutil.copytree(write_flickr(tmp_path) / "Flicker8k_Dataset", tmp_path / "copy")
    with pytest.raises(CaptionryError, match="Several files"):
        read_rows(tmp_path)


def test_two_coco_versions_of_one_split_are_rejected(tmp_path):
    with pytest.raises(CaptionryError, match="the same split"):
        read_rows(write_coco(tmp_path, train2014=range(3), train2017=range(3)))


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "expected the lists"),
        ({"images": [{"id": 1}], "annotations": []}, r"images\[0\]: missing key 'file_name'"),
        ({"images": [], "annotations": [{"image_id": 1, "caption": "x"}]}, "image_id 1 is not in 'images'"),
        ({"images": [{"id": 1, "file_name": "a"}], "annotations": [{"image_id": 1}]}, "missing key 'caption'"),
        ({"images": [{"id": 1, "file_name": "a"}] * 2, "annotations": []}, "duplicate image id 1"),
        ({"images": [], "annotations": []}, "contains no captions"),
    ],
)
def test_invalid_coco_file_reports_cause(tmp_path, document, message):
    (tmp_path / "captions.json").write_text(json.dumps(document))
    with pytest.raises(CaptionryError, match=message):
        read_rows(tmp_path)


def test_unusable_images_are_skipped_up_to_max_share(tmp_path):
    images = write_flickr(tmp_path, 40) / "Flicker8k_Dataset"
    (images / "1.jpg").unlink()
    (images / "2.jpg").write_bytes((images / "2.jpg").read_bytes()[:-300])
    dataset = read_dataset(tmp_path, SETTINGS)
    dataset = dataset.drop_images(find_unreadable_images(dataset.examples, dataset.image_root, ignore_event))
    assert [(entry.image, entry.reason[:7]) for entry in dataset.skipped] == [
        ("1.jpg", "no such"),
        ("2.jpg", "damaged"),
    ]
    dataset.require_usable(SETTINGS)
    with pytest.raises(CaptionryError, match=r"2 of 40 images .* 1\.jpg \(no such file\)"):
        dataset.require_usable(DataSettings(max_unusable_share=0.04))


def test_mtime_change_affects_only_that_fingerprint(tmp_path):
    before = read_dataset(write_flickr(tmp_path), SETTINGS).examples
    os.utime(tmp_path / "Flicker8k_Dataset" / "3.jpg", (1, 1))
    after = read_dataset(tmp_path, SETTINGS).examples
    changed = [new.image for old, new in zip(before, after, strict=True) if old.fingerprint != new.fingerprint]
    assert changed == ["3.jpg"]


def test_example_table_round_trips_rows(monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_ROWS", 2)
    examples = [
        Example("b", 7, ["x", "\u72ac"], "val", "val2017", "/b", "f", (0.25, 1.0)),
        Example("a", "7", []),
        Example("b", 7, ["y"], "val", "val2017"),
        Example("", 2**70, ["", "z"]),
        Example("a", "7", ["..."]),
    ]
    table = ExampleTable.from_rows(examples)
    assert list(table) == examples
    assert list(table[::-2]) == examples[::-2]
    assert table[-2] == examples[-2]
    assert list(table[1:][table[1:].is_in("split", [None])]) == [examples[1], *examples[3:]]
    merged = table.merge_by_image().drop_wordless_captions()
    assert [(example.image_id, example.captions) for example in merged] == [
        (2**70, ["z"]),
        ("7", []),
        (7, ["x", "\u72ac", "y"]),
    ]


def test_dataset_fingerprint_is_stable_across_blocks(tmp_path):
    location = Location.from_uri(tmp_path)
    examples = (Example(str(index), index, ["a", "b"], "train", fingerprint=str(index)) for index in range(10_001))
    dataset = Dataset(location, location, "csv", ExampleTable.from_rows(examples), [], [])
    assert dataset.compute_fingerprint("train", "val") == "19c98593c5646b74bc49b9ff"


def test_lone_surrogate_in_coco_caption_is_replaced(tmp_path):
    document = {"images": [{"id": 1, "file_name": "a"}], "annotations": [{"image_id": 1, "caption": "dog \ud83d"}]}
    (tmp_path / "captions.json").write_text(json.dumps(document))
    assert read_captions(tmp_path, SETTINGS).examples[0].captions == ["dog ?"]


def test_file_with_two_names_is_rejected(tmp_path):
    with (write_flickr(tmp_path) / "Flickr8k.token.txt").open("a") as file:
        file.write("Flicker8k_Dataset/3.jpg#0\tA dog\n")
    with pytest.raises(CaptionryError, match=r"3\.jpg is listed twice"):
        read_rows(tmp_path)


def test_real_datasets_have_expected_split_sizes(real_data):
    flickr = read_dataset(real_data / "flickr8k", SETTINGS)
    assert get_split_sizes(flickr) == [6000, 1000, 1000]
    assert {len(example.captions) for example in flickr.examples} == {5}
    assert get_split_sizes(read_dataset(real_data / "coco-mini", SETTINGS)) == [26, 3, 3]
