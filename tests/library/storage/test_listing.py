"""Listing directories that have symbolic links or file names that are not UTF-8."""

import os

import pytest

from captionry import CaptionryError
from captionry.config.sections import DataSettings
from captionry.data import read_dataset
from captionry.images import open_image
from captionry.inference.batch.inputs import list_images, open_path
from captionry.storage.paths import Location
from captionry.utils.errors import ImageError
from support.layouts import write_files

LATIN1_NAME = os.fsdecode(b"caf\xe9.jpg")


def test_links_to_ancestors_are_not_followed(tmp_path):
    write_files(tmp_path, {"data/a/1.jpg": "1", "data/b/2.jpg": "2", "other/3.jpg": "3", "sibling.jpg": "4"})
    links = {"up": "..", "a/up": "..", "b/up": "..", "a/self": ".", "linked": "../other", "../other/back": "../data"}
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    assert sorted(Location.from_uri(tmp_path / "data").list_files()) == ["a/1.jpg", "b/2.jpg", "linked/3.jpg"]


@pytest.mark.parametrize("target", ["deleted.jpg", "b.jpg"], ids=["missing", "loop"])
def test_dangling_link_is_reported(tmp_path, target):
    write_files(tmp_path, {"a.jpg": "1", "a.txt": "a dog", "b.txt": "a cat"})
    (tmp_path / "b.jpg").symlink_to(target)
    images = list_images([str(tmp_path)])
    assert list(images.iterate_column("image")) == [f"{tmp_path}/a.jpg", f"{tmp_path}/b.jpg"]
    with pytest.raises(ImageError):
        open_image(open_path(images[1].path), 1)
    assert "b.jpg" in [skipped.image for skipped in read_dataset(tmp_path, DataSettings()).skipped]


@pytest.mark.parametrize("arguments", [["."], ["a.jpg", LATIN1_NAME]], ids=["directory", "argument"])
def test_non_utf8_image_name_gives_image_error(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(write_files(tmp_path, {"a.jpg": "1", LATIN1_NAME: "2"}))
    _, image = list_images(arguments)
    with pytest.raises(ImageError, match="not valid UTF-8"):
        open_image(open_path(image.path), 1)


def test_non_utf8_path_is_refused(tmp_path):
    with pytest.raises(CaptionryError, match="not valid UTF-8"):
        read_dataset(tmp_path / LATIN1_NAME, DataSettings())
    with pytest.raises(CaptionryError, match="not valid UTF-8"):
        list_images([str(tmp_path / LATIN1_NAME)])
