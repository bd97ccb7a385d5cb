"""`caption` caches by image content."""

import os
import shutil

import pytest

from captionry import CaptionryError
from captionry.utils.events import LogEvent, ProgressEvent
from captionry_jobs.caption import caption_files


def test_replaced_images_are_captioned_again_and_copies_are_not(tmp_path, toy_models):
    file_size = max(map(len, toy_models.photos))

    def write_images(offset):
        photo_indices = [(index + offset) % len(toy_models.photos) for index in range(66)]
        for index, photo_index in enumerate(photo_indices):
            file = tmp_path / "photos" / f"{index:02}.jpg"
            file.write_bytes(toy_models.photos[photo_index].ljust(file_size, b"\0") + bytes([index]))
            os.utime(file, (1000, 1000))
        return [toy_models.captions["first"][index] for index in photo_indices]

    def caption_directory(name):
        rows = []
        events = []
        caption_files(tmp_path / name, toy_models.first, rows.append, store=tmp_path / "store", progress=events.append)
        computed_count = max((event.done for event in events if isinstance(event, ProgressEvent)), default=0)
        return [row["caption"] for row in rows], computed_count

    (tmp_path / "photos").mkdir()
    for offset in (0, 1):
        expected = write_images(offset)
        assert caption_directory("photos") == (expected, 66)
    shutil.copytree(tmp_path / "photos", tmp_path / "copy")
    assert caption_directory("copy") == (expected, 0)


def test_image_replaced_after_hashing_is_not_cached_under_old_digest(tmp_path, toy_models):
    for index in range(66):
        (tmp_path / f"{index:02}.jpg").write_bytes(toy_models.photos[0])

    def replace_image(event):
        if isinstance(event, LogEvent):  # the model is loaded after the images are hashed
            (tmp_path / "00.jpg").write_bytes(toy_models.photos[1])

    with pytest.raises(CaptionryError, match=r"00\.jpg changed"):
        caption_files(tmp_path, toy_models.first, [].append, store=tmp_path / "store", progress=replace_image)
    assert not list(tmp_path.glob("store/captions/*/*"))
