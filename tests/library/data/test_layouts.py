"""Layout detection, and the readers of all layouts."""

import csv
import json
import posixpath
import typing
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from captionry import CaptionryError
from captionry.config.sections import DataSettings, Layout
from captionry.data import read_captions, read_dataset
from captionry.data.readers import caption_file, registry, webdataset
from captionry.images import read_bytes
from captionry.storage.paths import Location
from support.layouts import (
    CAPTIONS,
    IMAGES,
    LAYOUTS,
    SPLITS,
    encode_coco,
    encode_content,
    encode_csv,
    encode_json_lines,
    encode_parquet,
    encode_tar,
    write_files,
)

EXPECTED = {name: (CAPTIONS[name], SPLITS[name], IMAGES[name]) for name in CAPTIONS}
IMAGE_A, IMAGE_B, IMAGE_C, IMAGE_D = IMAGES.values()
IGNORED_FILES = dict.fromkeys((".DS_Store", "images/._007.jpg", "train/._a.txt", "Thumbs.db"), b"\x00\x05\x16\x07")
IGNORED_FILES |= {"__MACOSX/images/007.jpg": b"", "__MACOSX/data.csv": "image,caption\n", "readme.txt": "Some pictures"}
TEXT_VARIANTS = {
    "utf-8 bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cr line endings": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


def get_contents(dataset):
    """Return the captions, split and bytes of each image, by base name."""
    return {
        posixpath.basename(example.image): (
            example.captions,
            example.split,
            read_bytes(dataset.image_root.with_path(example.path)),
        )
        for example in dataset.examples
    }


def load_captions(directory, files, data="", **options):
    dataset = read_captions(write_files(directory, files) / data, DataSettings(**options))
    return {example.image: example.captions for example in dataset.examples}


def load_images(directory, files):
    """Return the bytes of each image by its first caption, and the dataset."""
    dataset = read_dataset(write_files(directory, files), DataSettings())
    images = {
        example.captions[0]: read_bytes(dataset.image_root.with_path(example.path)) for example in dataset.examples
    }
    return images, dataset


def test_every_configurable_layout_has_a_reader_and_a_sample():
    layouts = set(typing.get_args(Layout))
    assert {*registry.READERS, registry.SIDECARS_LAYOUT} == layouts
    assert {layout for layout, _ in LAYOUTS.values()} == layouts


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_detected_among_ignored_files(tmp_path, name):
    layout, files = LAYOUTS[name]
    dataset = read_dataset(write_files(tmp_path, files | IGNORED_FILES), DataSettings())
    assert (dataset.layout, get_contents(dataset), dataset.skipped) == (layout, EXPECTED, [])
    assert get_contents(read_dataset(tmp_path, DataSettings(format=layout))) == EXPECTED


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize(
    "name", [name for name, (layout, _) in LAYOUTS.items() if layout not in ("parquet", "webdataset")]
)
def test_text_layouts_are_invariant_to_encoding_and_line_endings(tmp_path, name, variant):
    _, files = LAYOUTS[name]
    encode_text = TEXT_VARIANTS[variant]
    files = {path: encode_text(content) if isinstance(content, str) else content for path, content in files.items()}
    assert get_contents(read_dataset(write_files(tmp_path, files), DataSettings())) == EXPECTED


@pytest.mark.parametrize("name", ["csv-lists", "embedded", "webdataset", "sidecars"])
def test_layouts_are_read_from_s3(s3, tmp_path, name):
    directory = Location.from_uri(f"s3://captions/{tmp_path.name}")
    for path, content in LAYOUTS[name][1].items():
        (directory / path).write_bytes(encode_content(content))
    assert get_contents(read_dataset(str(directory), DataSettings(), store=directory / ".store")) == EXPECTED


@pytest.mark.parametrize(
    ("text", "caption"),
    [
        ("IMAGE;Caption\na.jpg;A dog, running", "A dog, running"),
        ("sep=;\nOur photos;\n;\nFile Name;Description;\n;;\na.jpg;A dog;\n", "A dog"),
        ('image, caption\na.jpg, "A dog, running" \n', "A dog, running"),
        ("image,caption\na.jpg,A dog , running, fast\n", "A dog , running, fast"),
        ('image,caption\na.jpg,He says, "sit"\n', 'He says, "sit"'),
        ('image,caption\na.jpg,"Stop" says the sign\n', '"Stop" says the sign'),
        ('image,caption\na.jpg,"Two\r\nlines, ""one"" , caption"\nimage,caption\n', 'Two\nlines, "one" , caption'),
        ("a.jpg,A dog\n", "A dog"),
        ("A dog, running\ta.jpg\n", "A dog, running"),
        (",caption,image\n0,[sic] a dog,a.jpg#0\n", "[sic] a dog"),
        ("image_name| comment_number| comment\na.jpg| 4   A dog runs .\n", "A dog runs ."),
        ('image_name| comment_number| comment\na.jpg| 0| " Rex is a dog\n', '" Rex is a dog'),
    ],
)
def test_irregular_csv_is_parsed(tmp_path, text, caption):
    assert load_captions(tmp_path, {"x.csv": text}) == {"a.jpg": [caption]}


@pytest.mark.parametrize("cell", ["['a dog', \"it's\"]", '["a dog", "it\\u0027s"]', "['a dog'\n \"it's\"]"])
def test_serialized_list_in_cell_is_parsed(tmp_path, cell):
    assert load_captions(tmp_path, {"x.csv": encode_csv([("image", "raw"), ("a.jpg", cell)])}) == {
        "a.jpg": ["a dog", "it's"]
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", "image,caption\na.jpg,A dog\nb.jpg,A cat,approved\n", "x.csv, line 3: expected 2 cells; got 3"),
        ("x.csv", "image,caption,note\na.jpg,A dog, running,\n", "line 2: expected 3 cells; got 4"),
        ("x.csv", 'image,caption\na.jpg,"A dog\nb.jpg,A nail of 5"\n', "line 2: a quoted cell is not terminated"),
        ("x.csv", 'image,caption\na.jpg,"A "big" dog"\n', "line 2: a quoted cell"),
        ("x.csv", "image,caption\na.jpg,A dog that\nruns\n", "line 3: expected an image and a caption"),
        ("x.csv", "image,caption\na.jpg,A dog\n,A cat\n", "line 3: 'image' is missing"),
        ("x.csv", "image,caption,split\n\na.jpg,A dog,holdout\n", "line 3: 'split' must be one of .*; got 'holdout'"),
        ("x.csv", "image,title,description\n", "ambiguous: 'title', 'description'. Select one with --caption-column"),
        ("x.csv", "Bild;Text\na.jpg;Hund\n", "no image column among 'Bild', 'Text'"),
        ("x.csv", b"image,caption\na.jpg,caf\xe9\n", "line 2: this is not UTF-8"),
        ("x.csv", "image,caption\na.jpg," + "dog " * 20_000, "a caption of a.jpg has 79,999 characters"),
        ("x.csv", "", "is empty"),
        ("x.jsonl", '{"image": "a.jpg", "text": "a"}\n{"image": "b.jpg"\n', "line 2: invalid JSON"),
        ("x.jsonl", '{"image": "a.jpg", "text": {"en": "a"}}', "line 1: 'text' must be text"),
        ("x.parquet", encode_parquet([{"image": "a.jpg", "text": "a"}])[:-9], "not a valid Parquet file"),
        ("x.parquet", encode_parquet([{"image": None, "text": "a"}]), "row 1: 'image' is missing"),
        ("x.tar", encode_tar({"1.txt": "a", "1.jpg": IMAGE_A})[:1800], "not a valid uncompressed tar"),
        ("x.json", '{"images": [{"filename": "a", "sentences": []}, {}]}', r"images\[1\]: missing key 'filename'"),
        ("x.xlsx", "PK", "Save it as 'CSV UTF-8'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_invalid_file_reports_position_and_cause(tmp_path, name, content, message):
    with pytest.raises(CaptionryError, match=message):
        load_captions(tmp_path, {name: content}, name)


def test_oversized_text_file_is_rejected(tmp_path):
    with (write_files(tmp_path, {"x.csv": "image,caption\n"}) / "x.csv").open("ab") as file:
        file.truncate(caption_file.MAX_FILE_BYTES + 1)
    with pytest.raises(CaptionryError, match="larger than the limit of 4 GiB"):
        load_captions(tmp_path, {})


def test_column_options_override_detection(tmp_path):
    files = {"x.dat": "Bild;image;Text;caption;Teil\na.jpg;b.jpg;Hund;dog;dev\n"}
    options = {"format": "csv", "image_column": "bild", "caption_column": "Text", "split_column": "Teil"}
    assert load_captions(tmp_path, files, "x.dat", **options) == {"a.jpg": ["Hund"]}
    with pytest.raises(CaptionryError, match="no column 'sku'"):
        load_captions(tmp_path, files, "x.dat", **options, group_column="sku")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("a.csv", "a copy.csv"), "captions without a split"),
        (("all.csv", "test.csv"), "has no split"),
        (("a.csv", "b.jsonl"), "--format"),
    ],
)
def test_conflicting_caption_files_are_rejected(tmp_path, names, message):
    texts = {"csv": "image,caption\na.jpg,A dog\n", "jsonl": '{"image": "a.jpg", "text": "a"}'}
    with pytest.raises(CaptionryError, match=message):
        load_captions(tmp_path, {name: texts[name.split(".")[1]] for name in names})


def test_run_and_caption_outputs_are_ignored(tmp_path):
    output_files = {
        "out/.run.json": "{}",
        "out/more.token.txt": "a.jpg#0\tx",
        "images/007.txt": "x",
        "x.csv": "007.jpg,x",
    }
    dataset = read_dataset(write_files(tmp_path, LAYOUTS["flickr30k"][1] | output_files), DataSettings())
    assert get_contents(dataset) == EXPECTED
    assert dataset.notes == ["Read results.token; ignored x.csv, 1 sidecar file."]


def test_coco_instances_and_precanned_captions_are_ignored(tmp_path):
    document = json.loads(encode_coco(["007.jpg"]))
    document["annotations"][0] |= {"is_precanned": True}
    document["annotations"][1] |= {"image_id": 0.0}
    files = {"val.json": json.dumps(document), "instances_val.json": '{"images": [], "annotations": [{"bbox": []}]}'}
    assert load_captions(tmp_path, files) == {"007.jpg": ["=1+1"]}


def test_img2dataset_shards_are_read_and_indexed(tmp_path, monkeypatch):
    shard = {"0.jpg": IMAGE_A, "0.json": "{}", "0.txt": "A dog", "1.jpg": IMAGE_B, "2.txt": "Lost"}
    files = {
        "00000.tar": encode_tar(shard),
        "00001.tar": encode_tar({"0.jpg": IMAGE_C, "0.txt": "A cat"}),
        "00000_stats.json": "{}",
    }
    files["00000.parquet"] = encode_parquet([{"caption": "A dog", "url": "x", "key": "0"}])
    images, dataset = load_images(tmp_path / "tars", files)
    assert images == {"A dog": IMAGE_A, "A cat": IMAGE_C}
    assert [(entry.image, entry.reason) for entry in dataset.skipped] == [
        ("00000.tar/1.jpg", "no caption"),
        ("00000.tar/2", "no such file"),
    ]

    store = Location.from_uri(tmp_path / "store")
    dataset = read_dataset(tmp_path / "tars", DataSettings(), store=store)
    monkeypatch.delattr(webdataset, "_read_samples")
    assert list(read_dataset(tmp_path / "tars", DataSettings(), store=store).examples) == list(dataset.examples)

    rows = [
        {"caption": "A dog", "error_message": None, "jpg": IMAGE_A},
        {"caption": "x", "error_message": "404", "jpg": None},
    ]
    assert load_images(tmp_path / "parquet", {"00000.parquet": encode_parquet(rows)})[0] == {"A dog": IMAGE_A}


def test_embedded_images_with_equal_or_external_paths_are_resolved(tmp_path):
    rows = [
        {"image": {"bytes": data, "path": "image.jpg"}, "text": text} for text, data in (("a", IMAGE_A), ("b", IMAGE_B))
    ]
    assert load_images(tmp_path / "same", {"x.parquet": encode_parquet(rows)})[0] == {"a": IMAGE_A, "b": IMAGE_B}
    rows.append({"image": {"bytes": None, "path": "c.jpg"}, "text": "c"})
    rows[1]["image"]["path"] = "b.jpg"
    assert (
        load_images(tmp_path / "path", {"x.parquet": encode_parquet(rows, row_group_size=2), "c.jpg": IMAGE_C})[0]["c"]
        == IMAGE_C
    )


def test_equal_file_names_are_resolved_by_directory(tmp_path):
    files = {
        "all/cats/1.jpg": IMAGE_A,
        "all/dogs/1.jpg": IMAGE_B,
        "x.csv": "path,text\ncats/1.jpg,a\ndogs\\1.jpg,b\nowls/1.jpg,c",
    }
    assert load_images(tmp_path / "nested", files)[0] == {"a": IMAGE_A, "b": IMAGE_B}
    files = {
        "train/1.jpg": IMAGE_A,
        "test/1.jpg": IMAGE_B,
        "test/2.jpg": IMAGE_C,
        "train.csv": "1.jpg,a\n2.jpg,lost",
        "test.csv": "1.jpg,b",
    }
    assert load_images(tmp_path / "splits", files)[0] == {"a": IMAGE_A, "b": IMAGE_B}


def test_paths_from_other_platforms_are_resolved(tmp_path):
    write_files(tmp_path, {"far/d.jpg": IMAGE_D})
    names = {"a": "CAF\u00c9.jpg", "b": "17", "c": "C:\\Users\\me\\photos\\c.jpg", "d": tmp_path / "far" / "d.jpg"}
    files = {
        unicodedata.normalize("NFD", "photos/caf\u00e9.JPG"): IMAGE_A,
        "photos/17.png": IMAGE_B,
        "photos/c.jpg": IMAGE_C,
    }
    files["x.csv"] = encode_csv([("caption", "image"), *names.items()])
    assert load_images(tmp_path / "data", files)[0] == {"a": IMAGE_A, "b": IMAGE_B, "c": IMAGE_C, "d": IMAGE_D}


def test_sidecars_in_class_or_separate_directories_are_paired(tmp_path):
    files = {
        "train/1.jpg": IMAGE_A,
        "train/1.jpg.txt": "a",
        "car/1.jpg": IMAGE_B,
        "car/1.txt": "b",
        "car/2.txt": "c",
        "car/3.jpg": IMAGE_C,
    }
    images, dataset = load_images(tmp_path / "paired", files)
    assert images == {"a": IMAGE_A, "b": IMAGE_B}
    assert [(entry.image, entry.reason) for entry in dataset.skipped] == [
        ("car/3.jpg", "no caption"),
        ("car/2", "no such file"),
    ]
    write_files(tmp_path / "separate", {"texts/1.txt": "a", "images/1.jpg": IMAGE_A})
    assert get_contents(read_dataset(tmp_path / "separate", DataSettings(format="sidecars"))) == {
        "1": (["a"], "train", IMAGE_A)
    }


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("kaggle-captions.txt", "csv"),
        ("karpathy.json", "karpathy"),
        ("tabs-and-spaces.token.txt", "flickr"),
        ("flickr8k-chinese.txt", "flickr"),
    ],
)
def test_real_caption_files_are_read_completely(real_data, name, layout):
    dataset = read_dataset(real_data / "formats" / name, DataSettings(), real_data / "flickr8k")
    assert (dataset.layout, dataset.skipped) == (layout, [])
    if name.endswith(".txt"):
        lines = (real_data / "formats" / name).read_text().strip().splitlines()
        assert dataset.examples.count_captions().sum() == len(lines) - (layout == "csv")


CAPTION_STRATEGY = st.text(st.sampled_from(list("ab1 ,;|\t\n\"'#\\[]\u00e9\u72ac\u2028\U0001f415")), max_size=12)
ROWS_STRATEGY = st.lists(
    st.tuples(
        st.sampled_from(list(CAPTIONS)), CAPTION_STRATEGY.map(str.strip).filter(lambda text: set(text) & set("ab1"))
    ),
    min_size=1,
)
TABLE_ENCODERS = {
    "comma.csv": lambda rows: encode_csv([("image", "caption"), *rows], ","),
    "semicolon.csv": lambda rows: encode_csv([("image", "caption"), *rows], ";"),
    "tab.csv": lambda rows: encode_csv([("image", "caption"), *rows], "\t"),
    "pipe.csv": lambda rows: encode_csv([("image", "caption"), *rows], "|"),
    "quoted.csv": lambda rows: encode_csv([("image", "caption"), *rows], quoting=csv.QUOTE_ALL),
    "lists.csv": lambda rows: encode_csv([("image", "caption"), *((name, str([text])) for name, text in rows)]),
    "x.jsonl": lambda rows: encode_json_lines({"image": name, "caption": text} for name, text in rows),
}


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(ROWS_STRATEGY, st.sampled_from(list(TABLE_ENCODERS)), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_captions_round_trip(tmp_path_factory, rows, name, encoding):
    expected = {image: [text for row_image, text in rows if row_image == image] for image, _ in rows}
    files = {name: TABLE_ENCODERS[name](rows).encode(encoding)}
    assert load_captions(tmp_path_factory.getbasetemp() / "round-trip", files, name) == expected


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from(list(LAYOUTS)), st.floats(0, 1), st.integers(0, 40), st.binary(max_size=4))
def test_corrupted_file_is_read_or_raises_captionry_error(
    tmp_path_factory, name, relative_offset, deleted_count, inserted_bytes
):
    path, content = list(LAYOUTS[name][1].items())[-1]
    data = encode_content(content)
    start = int(relative_offset * len(data))
    directory = write_files(tmp_path_factory.getbasetemp() / f"corrupted-{name}", LAYOUTS[name][1])
    write_files(directory, {path: data[:start] + inserted_bytes + data[start + deleted_count :]})
    try:
        outcome = read_dataset(directory, DataSettings()).summarize()["source"]
    except CaptionryError as error:
        outcome = str(error)
    assert str(directory) in outcome
