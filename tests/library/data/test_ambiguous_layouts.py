"""Inputs that a reader could accept with wrong rows: each gives the right rows or an error that names the cause."""

import json

import pytest

from captionry import CaptionryError
from captionry.config.sections import DataSettings
from captionry.data import read_captions, read_dataset
from captionry.data.readers import parquet_names, webdataset
from captionry.images import read_bytes
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.paths import Location
from captionry.storage.result_cache import ResultCache
from support.layouts import (
    IMAGES,
    encode_csv,
    encode_json_lines,
    encode_parquet,
    encode_tar,
    encode_tar_members,
    write_files,
)

IMAGE_A, IMAGE_B, IMAGE_C, IMAGE_D = IMAGES.values()


def load_dataset(directory, files, store=None, **options):
    return read_dataset(write_files(directory, files), DataSettings(**options), store=store)


def load_captions(directory, files, **options):
    dataset = read_captions(write_files(directory, files), DataSettings(**options))
    return {example.image: example.captions for example in dataset.examples}


def get_contents(dataset):
    return {
        example.image: (example.captions, read_bytes(dataset.image_root.with_path(example.path)))
        for example in dataset.examples
    }


def create_table(columns, captions, delimiter):
    """Join the cells without quoting."""
    rows = [{"id": str(index), "image": image, "caption": captions[image]} for index, image in enumerate(captions)]
    lines = [columns, *([row[column] for column in columns] for row in rows)]
    return "".join(delimiter.join(cells) + "\n" for cells in lines)


COLUMN_ORDERS = [
    ("id", "image", "caption"),
    ("image", "caption", "id"),
    ("caption", "image"),
    ("id", "caption", "image"),
]
IMAGE_NAMES = [("a.jpg", "b.jpg", "c.jpg"), ("101", "102", "103"), ("dog", "cat", "nail")]
STRAY_QUOTES = ['"Sit, he says', "A cat", 'A nail of 12"']


@pytest.mark.parametrize("names", IMAGE_NAMES)
@pytest.mark.parametrize("columns", COLUMN_ORDERS)
def test_stray_quotes_in_tsv_are_caption_text(tmp_path, columns, names):
    captions = dict(zip(names, STRAY_QUOTES, strict=True))
    expected = {name: [caption] for name, caption in captions.items()}
    assert load_captions(tmp_path, {"x.tsv": create_table(columns, captions, "\t")}) == expected


@pytest.mark.parametrize("delimiter", ",;|")
@pytest.mark.parametrize("names", IMAGE_NAMES)
@pytest.mark.parametrize("columns", COLUMN_ORDERS)
def test_stray_quotes_across_csv_rows_are_rejected(tmp_path, columns, names, delimiter):
    captions = {names[0]: '"Sit he says', names[1]: 'A nail of 12"', names[2]: "A cat"}
    with pytest.raises(CaptionryError, match=r"x\.csv, line 2: a quoted cell is not terminated"):
        load_captions(tmp_path, {"x.csv": create_table(columns, captions, delimiter)})


def test_stray_quotes_in_one_tsv_row_do_not_join_cells(tmp_path):
    files = {"x.tsv": 'image\tcaption_1\tcaption_2\na.jpg\t"Sit\tA nail of 12"\n'}
    assert load_captions(tmp_path, files) == {"a.jpg": ['"Sit', 'A nail of 12"']}


def test_unclosed_quote_in_a_quoted_tsv_is_rejected(tmp_path):
    files = {"x.tsv": 'image\tcaption\n"a.jpg"\t"Sit\n"b.jpg"\t"A cat"\n'}
    with pytest.raises(CaptionryError, match="line 2: a quoted cell is not terminated"):
        load_captions(tmp_path, files)


def test_line_numbers_are_exact_after_a_stray_tsv_quote(tmp_path):
    files = {"x.tsv": 'image\tcaption\na.jpg\t"Sit\nb.jpg\tA cat\n\tNo image\n'}
    with pytest.raises(CaptionryError, match="line 4: 'image' is missing"):
        load_captions(tmp_path, files)


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("names", IMAGE_NAMES)
@pytest.mark.parametrize("columns", [*COLUMN_ORDERS, ("id", "image", "caption", "thumbnail")])
def test_quoted_multiline_captions_are_preserved(tmp_path, columns, names, delimiter):
    captions = ["A dog\n\nruns, fast", "Seen in\n2021, in Paris", "It costs\n1,000 dollars"]
    records = [
        {"id": 7, "image": name, "caption": caption, "thumbnail": "small.jpg"}
        for name, caption in zip(names, captions, strict=True)
    ]
    table = encode_csv([columns, *([record[column] for column in columns] for record in records)], delimiter)
    assert load_captions(tmp_path, {"x.csv": table}) == {record["image"]: [record["caption"]] for record in records}


@pytest.mark.parametrize(
    "members",
    [
        [("0.jpg", IMAGE_A), ("0.txt", b"a"), ("1.jpg", IMAGE_B), ("1.txt", b"b"), ("0.jpg", IMAGE_C), ("0.txt", b"c")],
        [("0.jpg", IMAGE_A), ("0.txt", b"a"), ("./0.jpg", IMAGE_C), ("./0.txt", b"c")],
        [("0.jpg", IMAGE_A), ("0.txt", b"a"), ("0.png", IMAGE_C), ("0.txt", b"c")],
        [("0.jpg", IMAGE_A), ("0.txt", b"a"), ("0.jpg", IMAGE_C)],
    ],
    ids=["sample", "dot prefix", "other suffix", "image only"],
)
def test_repeated_tar_key_is_rejected(tmp_path, members):
    with pytest.raises(CaptionryError, match=r"x\.tar has several members named 0\.(jpg|txt)"):
        load_dataset(tmp_path, {"x.tar": encode_tar_members(members)})


@pytest.mark.parametrize(
    "members",
    [[("0.jpg", IMAGE_A), ("0.txt", b"a")] * 2, [("0.jpg", IMAGE_A), ("0.txt", b"outdated"), ("0.txt", b"a")]],
    ids=["identical copies", "updated text"],
)
def test_unambiguous_repeated_tar_members_are_read(tmp_path, members):
    assert get_contents(load_dataset(tmp_path, {"x.tar": encode_tar_members(members)})) == {
        "x.tar/0.jpg": (["a"], IMAGE_A)
    }


def write_v1_tar_index(store, tar_path, samples):
    """Store the index of a tar as the first release did."""
    location = Location.from_uri(tar_path)
    columns = dict.fromkeys(("caption_column", "split_column", "group_column"))
    key = compute_cache_key(location.compute_fingerprint(location.get_stat()), location.name, columns)
    ResultCache(store, "readings", key).write({key: json.dumps(samples)})


def test_cached_tar_index_does_not_preserve_a_wrong_pairing(tmp_path):
    tar = encode_tar_members([("0.jpg", IMAGE_A), ("0.txt", b"a"), ("0.jpg", IMAGE_C), ("0.txt", b"c")])
    directory = write_files(tmp_path / "data", {"x.tar": tar})
    store = Location.from_uri(tmp_path / "store")
    write_v1_tar_index(store, directory / "x.tar", [["x.tar/0.jpg", ["c"], None, [], 512, len(IMAGE_A)]])
    with pytest.raises(CaptionryError, match="several members"):
        read_dataset(directory, DataSettings(), store=store)


def test_tar_index_is_upgraded_once_and_keeps_its_notes(tmp_path, monkeypatch):
    directory = write_files(
        tmp_path / "data", {"x.tar": encode_tar({"0.jpg": IMAGE_A, "0.png": IMAGE_B, "0.txt": "a"})}
    )
    store = Location.from_uri(tmp_path / "store")
    write_v1_tar_index(store, directory / "x.tar", [["x.tar/0.jpg", ["a"], None, [], 512, len(IMAGE_A)]])
    read_dataset(directory, DataSettings(), store=store)
    monkeypatch.delattr(webdataset, "_read_samples")
    dataset = read_dataset(directory, DataSettings(), store=store)
    assert get_contents(dataset) == {"x.tar/0.jpg": (["a"], IMAGE_A)}
    assert "several images" in dataset.notes[0]


@pytest.mark.parametrize("caption_name", ["0.caption", "0.jpg.caption"])
@pytest.mark.parametrize("tags_name", ["0.txt", "0.jpg.txt"])
def test_caption_sidecar_takes_precedence_over_txt(tmp_path, caption_name, tags_name):
    files = {
        "0.jpg": IMAGE_A,
        caption_name: "A dog",
        tags_name: "outdoors",
        "1.jpg": IMAGE_B,
        "1.caption": "\n",
        "1.txt": "A cat",
    }
    dataset = load_dataset(tmp_path, files)
    assert get_contents(dataset) == {"0.jpg": (["A dog"], IMAGE_A), "1.jpg": (["A cat"], IMAGE_B)}
    assert tags_name in dataset.notes[0]
    assert dataset.skipped == []
    assert load_captions(tmp_path, {}, caption_column="txt") == {"0.jpg": ["outdoors"], "1.jpg": ["A cat"]}


def test_caption_member_takes_precedence_over_txt(tmp_path):
    files = {"x.tar": encode_tar({"0.jpg": IMAGE_A, "0.caption": "A dog", "0.txt": "outdoors"})}
    assert load_captions(tmp_path, files) == {"x.tar/0.jpg": ["A dog"]}
    assert load_captions(tmp_path, files, caption_column="txt") == {"x.tar/0.jpg": ["outdoors"]}


@pytest.mark.parametrize(
    "cell",
    [
        '{"text": ["A dog", "A pet"]}',
        "{'text': ['A dog', 'A pet']}",
        '[{"text": ["A dog"]}, "A pet"]',
        "['A dog', None, 'A pet']",
        "('A dog', 'A pet')",
    ],
)
def test_serialized_caption_collections_are_unpacked(tmp_path, cell):
    files = {"x.csv": encode_csv([("image", "caption"), ("a.jpg", cell)])}
    assert load_captions(tmp_path, files) == {"a.jpg": ["A dog", "A pet"]}


def test_label_studio_json_export_is_unpacked(tmp_path):
    files = {"x.json": json.dumps([{"image": "a.jpg", "caption": {"text": ["A dog", "A pet"]}}])}
    assert load_captions(tmp_path, files) == {"a.jpg": ["A dog", "A pet"]}


@pytest.mark.parametrize("cell", ['{"en": "A dog", "de": "Ein Hund"}', "[{'from': 'gpt', 'value': 'A dog'}]"])
def test_other_serialized_objects_require_caption_column(tmp_path, cell):
    files = {"x.csv": encode_csv([("image", "caption"), ("a.jpg", cell)])}
    with pytest.raises(CaptionryError, match=r"line 2: 'caption' contains a serialized object.*--caption-column"):
        load_captions(tmp_path, files)
    assert load_captions(tmp_path, files, caption_column="caption") == {"a.jpg": [cell]}


@pytest.mark.parametrize("cell", ['("Untitled")', "{'a dog'}", "[2019]", '["Rex"] runs', "{name} runs"])
def test_bracketed_prose_is_one_caption(tmp_path, cell):
    files = {"x.csv": encode_csv([("image", "caption"), ("a.jpg", cell)])}
    assert load_captions(tmp_path, files) == {"a.jpg": [cell]}


SPLIT_IMAGES = {
    "train/a.jpg": IMAGE_A,
    "train/b.jpg": IMAGE_B,
    "Validation/train/c.jpg": IMAGE_C,
    "test2017/d.jpg": IMAGE_D,
}


@pytest.mark.parametrize(
    "format_name",
    [str, lambda path: path.rpartition("/")[2], lambda path: "C:\\dev\\" + path.replace("/", "\\")],
    ids=["relative", "base name", "other machine"],
)
def test_split_directories_define_splits(tmp_path, format_name):
    records = [{"file_name": format_name(path), "text": path} for path in SPLIT_IMAGES]
    dataset = load_dataset(tmp_path / "test", SPLIT_IMAGES | {"metadata.jsonl": encode_json_lines(records)})
    splits = {example.captions[0]: example.split for example in dataset.examples}
    assert splits == dict(zip(SPLIT_IMAGES, ("train", "train", "val", "test"), strict=True))
    assert dataset.notes == []


def test_missing_image_counts_as_unusable_with_split_directories(tmp_path):
    table = "".join(f"{name}.jpg,A dog\n" for name in "abcde")
    assert load_dataset(tmp_path, SPLIT_IMAGES | {"x.csv": table}).describe_unusable_images() == [
        "e.jpg (no such file)"
    ]


def test_split_lists_take_precedence_over_split_directories(tmp_path):
    files = {"x.csv": "".join(f"{path},A dog\n" for path in SPLIT_IMAGES)}
    files |= {"train.txt": "test2017/d.jpg", "val.txt": "train/b.jpg", "test.txt": "train/a.jpg"}
    splits = {example.image: example.split for example in load_dataset(tmp_path, SPLIT_IMAGES | files).examples}
    assert splits == {"test2017/d.jpg": "train", "train/b.jpg": "val", "train/a.jpg": "test"}


def test_class_directories_are_not_splits(tmp_path):
    images = {"train/a.jpg": IMAGE_A, "test/b.jpg": IMAGE_B, "car/c.jpg": IMAGE_C}
    dataset = load_dataset(tmp_path, images | {"x.csv": "".join(f"{path},A dog\n" for path in images)})
    assert "outside the split directories, such as car/c.jpg" in dataset.notes[0]
    assert len(dataset.examples) == 3


def create_embedded_rows(rows):
    return [{"image": {"bytes": data, "path": path}, "caption": caption} for path, data, caption in rows]


@pytest.mark.parametrize(
    ("paths", "expected_names"),
    [
        (("a.jpg", "b.jpg"), ("a.jpg", "b.jpg")),
        ((None, None), ("000000001", "000000002")),
        (("image.jpg", "image.jpg"), ("000000001", "000000002")),
    ],
)
def test_parquet_rows_of_one_image_are_merged_across_shards(tmp_path, monkeypatch, paths, expected_names):
    files = {}
    for shard in range(2):
        rows = [(paths[index % 2], (IMAGE_A, IMAGE_B)[index % 2], f"{shard} {index}") for index in range(4)]
        files[f"train-0000{shard}-of-00002.parquet"] = encode_parquet(create_embedded_rows(rows), row_group_size=3)
    first_name, second_name = (f"train-00000-of-00002.parquet/{name}" for name in expected_names)
    expected = {
        first_name: (["0 0", "0 2", "1 0", "1 2"], IMAGE_A),
        second_name: (["0 1", "0 3", "1 1", "1 3"], IMAGE_B),
    }
    store = Location.from_uri(tmp_path / "store")
    assert get_contents(load_dataset(tmp_path / "data", files, store)) == expected
    monkeypatch.delattr(parquet_names, "_compute_digests")
    assert get_contents(load_dataset(tmp_path / "data", {}, store)) == expected


def test_parquet_rows_of_one_binary_image_are_merged(tmp_path):
    rows = [{"jpg": IMAGE_A, "caption": "a"}, {"jpg": IMAGE_A, "caption": "b"}]
    assert load_captions(tmp_path, {"x.parquet": encode_parquet(rows)}) == {"x.parquet/000000001": ["a", "b"]}


def test_occasional_duplicate_in_parquet_stays_a_separate_example(tmp_path):
    rows = create_embedded_rows((None, data, "a") for data in (IMAGE_A, IMAGE_B, IMAGE_C, IMAGE_D, IMAGE_A))
    assert len(load_captions(tmp_path, {"x.parquet": encode_parquet(rows)})) == 5


@pytest.mark.parametrize(
    ("prompt_column", "response_column"),
    [("prompt", "response"), ("Prompt", "Output"), ("text", "gt_answer"), ("prompt", "llava")],
)
@pytest.mark.parametrize("layout", ["jsonl", "tar"])
def test_instruction_is_not_read_as_the_caption(tmp_path, layout, prompt_column, response_column):
    records = [{"image": f"{name}.jpg", prompt_column: "Describe it.", response_column: name} for name in "ab"]
    files = {"x.jsonl": encode_json_lines(records)}
    if layout == "tar":
        members = {
            "a.jpg": IMAGE_A,
            "a.json": json.dumps(records[0]),
            "b.jpg": IMAGE_B,
            "b.json": json.dumps(records[1]),
        }
        files = {"x.tar": encode_tar(members)}
    with pytest.raises(CaptionryError, match=f"'{prompt_column}'.*--caption-column"):
        load_captions(tmp_path, files)
    assert list(load_captions(tmp_path, files, caption_column=response_column).values()) == [["a"], ["b"]]


def test_text_to_image_prompts_are_captions(tmp_path):
    files = {"x.csv": "image,prompt,seed\na.jpg,A dog,1\nb.jpg,A cat,2\n"}
    assert load_captions(tmp_path, files) == {"a.jpg": ["A dog"], "b.jpg": ["A cat"]}


@pytest.mark.parametrize("depth", [900, 20_000, 45_000, 1_000_000])
@pytest.mark.parametrize(
    ("name", "template", "position"),
    [
        ("x.jsonl", '{"image": "a.jpg", "text": "a"}\n{"image": "b.jpg", "text": NESTED}', "line 2"),
        ("x.jsonl", '{"image": "a.jpg", "text": "a"}\nNESTED', "line 2"),
        ("x.json", '[{"image": "a.jpg", "text": "[a"},\n{"image": "b.jpg", "text": NESTED}]', "(line|entry) 2"),
        ("x.json", '{"images": [\n{"filename": "a.jpg", "sentences": NESTED}]}', r"(line 2|images\[0\])"),
        ("x.tar", '{"caption": NESTED}', r"0\.json"),
    ],
)
def test_deeply_nested_json_is_rejected_with_its_position(tmp_path, name, template, position, depth):
    content = template.replace("NESTED", "[" * depth + "]" * depth)
    if name == "x.tar":
        content = encode_tar({"0.jpg": IMAGE_A, "0.json": content})
    with pytest.raises(CaptionryError, match=f"{name}, {position}: "):
        load_captions(tmp_path, {name: content})
