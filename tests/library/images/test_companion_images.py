"""A camera raw file beside a JPEG of the same photo."""

from captionry.config.sections import DataSettings
from captionry.data import read_dataset
from captionry.inference.batch.inputs import list_images
from captionry.inference.batch.sidecars import Sidecars
from support.factories import build_noise_image


def test_sidecar_belongs_to_primary_image(tmp_path):
    build_noise_image().save(tmp_path / "a.jpg")
    (tmp_path / "a.cr3").write_bytes(b"raw")
    (image,) = Sidecars(overwrite=False).select_images(list_images([str(tmp_path)]), [])
    assert image.path.endswith("a.jpg")
    (tmp_path / "a.txt").write_text("a photo")
    assert list(read_dataset(tmp_path, DataSettings()).examples.iterate_column("image")) == ["a.jpg"]
