"""Captioning many files."""

import csv
import json
import os
import uuid

import pytest
from pyarrow import parquet

from captionry import CaptionryError
from captionry.inference.batch.inputs import list_images
from captionry.storage.paths import Location
from captionry.utils.events import ProgressEvent
from captionry_jobs.caption import caption_files
from support.commands import Command
from support.listeners import assert_loopback_only, list_listeners
from support.servers import BUCKET


def write_photos(directory, toy_models, count):
    """Write `count` distinct image files, and return their expected rows."""
    expected_rows = []
    for index in range(count):
        name = f"{index:03} #%.jpg"
        photo_index = index % len(toy_models.photos)
        unique_content = toy_models.photos[photo_index] + str(index).encode()  # decoders ignore trailing bytes
        (Location.from_uri(directory) / name).write_bytes(unique_content)
        expected_rows.append({"image": f"{directory}/{name}", "caption": toy_models.captions["first"][photo_index]})
    return expected_rows


def read_json_lines(file):
    return [json.loads(line) for line in Location.from_uri(file).read_text().splitlines()]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["."], ["./[x].jpg", "./b.JPG", "./more/a.png", "./more/deep/c.png"]),
        (["more/", "*.JPG", "./more/a.png", "gone.jpg"], ["more/a.png", "more/deep/c.png", "b.JPG", "gone.jpg"]),
        (["**/*.png"], ["more/a.png", "more/deep/c.png"]),
        (["*/*.png", "[x].jpg"], ["more/a.png", "[x].jpg"]),
        (["more/d*"], ["more/deep/c.png"]),
    ],
)
def test_files_directories_and_patterns_list_each_image_once(tmp_path, monkeypatch, paths, expected):
    monkeypatch.chdir(tmp_path)
    for name in ["b.JPG", "more/deep/c.png", "more/a.png", "[x].jpg", "._b.JPG", "notes.txt"]:
        Location.from_uri(name).write_bytes(b"")
    assert list(list_images(paths).iterate_column("image")) == expected
    with pytest.raises(CaptionryError, match=r"no image at \*\.gif"):
        list_images([*paths, "*.gif"])


@pytest.mark.parametrize("path", ["mock://key:se/cret@bucket/a.jpg", "mock://bucket/a.jpg?token=se/cret"])
def test_uri_with_credentials_is_rejected_without_leaking_them(path):
    with pytest.raises(CaptionryError, match="without credentials") as caught:
        list_images([path])
    assert "cret" not in str(caught.value)


def test_every_output_format_has_one_row_per_input(toy_models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=cmd,\u72ac.jpg", "COCO_val2014_000000000042.jpg", "bad.jpg", "gone.jpg"]
    for name, data in zip(names, [*toy_models.photos[:2], b"text"], strict=False):
        (tmp_path / name).write_bytes(data)
    for suffix in ("jsonl", "csv", "parquet", "json"):
        assert caption_files(names, toy_models.first, f"out/all.{suffix}") == (2, 2, 0)
    rows = read_json_lines("out/all.jsonl")
    assert [row["image"] for row in rows] == names
    assert [row["caption"] for row in rows[:2]] == toy_models.captions["first"][:2]
    assert rows[3] == {"image": "gone.jpg", "error": "no such file"}
    assert parquet.read_table("out/all.parquet").to_pylist() == [{"caption": None, "error": None} | row for row in rows]
    with open("out/all.csv", encoding="utf-8-sig", newline="") as file:
        csv_rows = list(csv.DictReader(file))
    assert [{name: value.removeprefix("'") for name, value in row.items() if value} for row in csv_rows] == rows
    assert csv_rows[0]["image"] == f"'{names[0]}"
    coco = Location.from_uri("out/all.json").read_json()
    assert coco[1::2] == [
        {"image_id": 42, "caption": rows[1]["caption"]},
        {"image_id": "gone.jpg", "caption": "", "error": "no such file"},
    ]


def test_existing_files_are_replaced_only_with_overwrite(toy_models, tmp_path):
    rows = write_photos(tmp_path, toy_models, 3)
    sidecar = tmp_path / "001 #%.txt"
    for file in (sidecar, tmp_path / "captions.json"):
        file.write_text("user content")
    for output, message in ((tmp_path / "captions.json", "exists"), (rows[0]["image"], "must end in")):
        with pytest.raises(CaptionryError, match=message):
            caption_files(tmp_path, toy_models.first, output)
    assert caption_files(tmp_path, toy_models.first, sidecars=True) == (2, 0, 1)
    assert sidecar.read_text() == "user content"
    assert (tmp_path / "002 #%.txt").read_text() == f"{rows[2]['caption']}\n"
    assert caption_files(tmp_path, toy_models.first, sidecars=True) == (0, 0, 3)
    caption_files(tmp_path, toy_models.first, sidecars=True, overwrite=True)
    assert sidecar.read_text() == f"{rows[1]['caption']}\n"
    (tmp_path / "001 #%.png").touch()
    with pytest.raises(CaptionryError, match="would share"):
        caption_files(tmp_path, toy_models.first, sidecars=True, overwrite=True)


def test_interrupted_command_resumes_and_recomputes_only_changes(toy_models, tmp_path):
    expected = write_photos(tmp_path / "photos", toy_models, 100)
    output = tmp_path / "out" / "all.jsonl"

    def count_computed_images(model=toy_models.first, stop_at=None, **options):
        totals = [0]

        def record_total(event):
            if isinstance(event, ProgressEvent):
                totals.append(event.total)
                if event.done == stop_at:
                    raise KeyboardInterrupt

        caption_files(
            tmp_path / "photos", model, output, store=tmp_path, overwrite=True, progress=record_total, **options
        )
        return totals[-1]

    with pytest.raises(KeyboardInterrupt):
        count_computed_images(stop_at=70)
    assert list(output.parent.iterdir()) == []
    assert count_computed_images() == 30
    assert count_computed_images() == 0
    os.utime(expected[4]["image"], (1, 1))
    with open(expected[5]["image"], "ab") as file:
        file.write(b"changed")
    assert count_computed_images() == 1
    assert read_json_lines(output) == expected
    assert count_computed_images(decoding={"max_length": 3}) == 100
    assert count_computed_images(toy_models.second) == 100


def test_ray_actors_read_from_and_write_to_s3(s3, toy_models):
    bucket = f"{BUCKET}/{uuid.uuid4().hex}"
    expected = write_photos(f"{bucket}/photos", toy_models, 130)
    (Location.from_uri(bucket) / "photos" / "bad.jpg").write_bytes(b"text")
    options = ["--model", toy_models.first, "--store", f"{bucket}/store", "--output", f"{bucket}/all.jsonl"]
    with Command("caption", f"{bucket}/*/*.jpg", *options, "--address", "local") as command:
        command.wait_until(lambda: command.named("MapWorker"), pause=0.2)
        assert_loopback_only(list_listeners(command), "MapWorker")
        command.finish(1)
    assert "on 2 x 1 CPU for 131 images" in command.stderr
    *rows, error_row = read_json_lines(f"{bucket}/all.jsonl")
    assert rows == expected
    assert list(error_row) == ["image", "error"]
    assert error_row["image"] == f"{bucket}/photos/bad.jpg"
    assert (Location.from_uri(bucket) / "store" / "scratch").list_files() == {}
    assert [name for name in Location.from_uri(bucket).list_files() if "/" not in name] == ["all.jsonl"]
