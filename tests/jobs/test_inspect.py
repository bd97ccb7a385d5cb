"""`captionry inspect`, and the imports of the commands that need no model."""

import json
import re

import pytest

from support.commands import captionry
from support.factories import write_flickr


def test_inspect_shows_counts_vocabulary_and_skipped_images(tmp_path):
    write_flickr(tmp_path, 30, lists={"train": range(20), "dev": range(20, 25), "test": range(25, 29)})
    (tmp_path / "Flicker8k_Dataset" / "0.jpg").write_bytes(b"")
    with (tmp_path / "Flickr8k.token.txt").open("a") as file:
        file.write("20.jpg#2\tzebra\n" * 9)
    stdout = captionry("inspect", tmp_path).stdout
    assert re.search(r"train +19 +38\nval +5 +19\ntest +4 +8", stdout)
    assert "Vocabulary: 25 words" in stdout  # 5 words and the numbers 0 to 19: no zebra
    assert "empty (0 bytes): 0.jpg" in stdout
    assert "in no split: 29.jpg" in stdout
    rows = [json.loads(line) for line in captionry("inspect", tmp_path, "--rows").stdout.splitlines()]
    assert len(rows) == 28
    captions = ["A dog , number 1 of kind 0 .", "A dog , number 1 of kind 1 ."]
    assert rows[0] == {"image": "1.jpg", "captions": captions, "split": "train"}


def test_inspect_applies_column_options_and_reports_a_group_leak(tmp_path):
    table = "Bild;Text;Teil;sku\n0.jpg;Hund;train;a\n1.jpg;Katze;dev;a\n2.jpg;Maus;test;b\n"
    (write_flickr(tmp_path, 3) / "meine.csv").write_text(table)
    options = ["--format=csv", "--image-column=Bild", "--split-column=Teil", "--group-column=sku"]
    command = captionry("inspect", tmp_path, *options, "--rows")
    assert json.loads(command.stdout.splitlines()[1]) == {"image": "1.jpg", "captions": ["Katze"], "split": "val"}
    assert "Groups in several splits, which inflates scores: 1. 0.jpg (train) = 1.jpg (val)" in command.stderr


def test_missing_path_gives_a_one_line_error():
    stderr = captionry("inspect", "/no/such", status=1).stderr
    assert re.fullmatch(r"Error: There is no file or directory /no/such\. Check the path\.\n", stderr)


@pytest.mark.parametrize("command", ["--help", "inspect", "score"])
def test_light_commands_import_neither_torch_nor_ray(tmp_path, command):
    (write_flickr(tmp_path) / "results.json").write_text('[{"image_id": "0.jpg", "caption": "a dog"}]')
    arguments = {
        "inspect": [tmp_path],
        "score": [tmp_path / "results.json", tmp_path, "--split=all", "--partial", "--no-meteor"],
    }
    imports = captionry(command, *arguments.get(command, []), env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert re.search(r"\| +captionry$", imports, re.MULTILINE)
    assert not re.search(r"\| +(torch|ray)$", imports, re.MULTILINE)


def test_help_imports_no_numeric_or_validation_library():
    imports = captionry("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert re.search(r"\| +argparse$", imports, re.MULTILINE)
    assert not re.search(r"\| +(numpy|pyarrow|pydantic)$", imports, re.MULTILINE)
