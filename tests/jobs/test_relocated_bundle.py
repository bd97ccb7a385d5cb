"""`Captioner`, `caption` and HTTP, on a copy of a bundle whose run, data and features are unavailable."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from captionry import Captioner, CaptionryError, ImageError
from captionry.data.synthetic import draw_images
from support.clients import run_server
from support.commands import captionry
from support.factories import build_noise_image


@pytest.fixture(scope="module")
def model(demo, tmp_path_factory):
    bundle = shutil.copytree(demo.run / "model", tmp_path_factory.mktemp("moved") / "model")
    renamed_directory = demo.run.parent.rename(demo.run.parent.with_name("hidden"))
    yield bundle
    renamed_directory.rename(demo.run.parent)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Synthetic shapes, and noise images whose captions are sensitive to small numerical differences."""
    directory = tmp_path_factory.mktemp("photos")
    for index, image in enumerate(draw_images(20, "photos")):
        (directory / f"shape {index}.png").write_bytes(image.png)
        build_noise_image(900, 1200, index).save(directory / f"noise {index}.jpg")
    return sorted(directory.iterdir())


@pytest.fixture(scope="module")
def captioner(model):
    return Captioner.load(model)


def test_python_cli_and_http_return_identical_captions(captioner, model, photos, tmp_path):
    expected = captioner.caption(photos)
    assert len(set(expected)) >= 20
    assert [captioner.caption(photo.read_bytes()) for photo in photos] == expected

    captionry("caption", photos[0].parent, "--model", model, "--output", tmp_path / "out.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert rows == [{"image": str(photo), "caption": text} for photo, text in zip(photos, expected, strict=True)]

    with run_server(model) as (_, client), ThreadPoolExecutor(16) as pool:
        sequential_responses = [client.post("/caption", files={"image": photo.read_bytes()}) for photo in photos]
        concurrent_responses = list(pool.map(lambda photo: client.post("/caption", content=photo.read_bytes()), photos))
    assert [response.json()["caption"] for response in sequential_responses + concurrent_responses] == 2 * expected


def test_captioner_accepts_pil_images_and_decoding_options(captioner, photos):
    assert captioner.caption(Image.open(photos[-1])) == captioner.caption(photos[-1])
    assert captioner.caption([]) == []
    sampled = captioner.caption(photos, temperature=1.5)
    assert captioner.caption(photos, temperature=1.5) == sampled
    assert captioner.caption(photos, temperature=1.5, seed=1) != sampled
    with pytest.raises(ImageError, match="Image 2: not an image"):
        captioner.caption([photos[0], b"text"])
    with pytest.raises(CaptionryError, match="Did you mean 'beam_size'"):
        captioner.caption(photos, beamsize=2)


def test_encoder_loads_offline_from_directory(captioner, model, photos, tmp_path):
    directory = shutil.copytree(captioner.model.encoders[0].fetch_directory(), tmp_path / "encoder")
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    assert "--encoder" in captionry("caption", photos[0], "--model", model, env=env, status=1).stderr
    stdout = captionry("caption", photos[0], "--model", model, "--encoder", directory, env=env).stdout
    assert stdout == f"{photos[0]}\t{captioner.caption(photos[0])}\n"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("weights.safetensors", "", "incomplete or damaged"),
        ("vocabulary.json", '["a"]', "incomplete or damaged"),
        ("recipe.yaml", "mle: &a {x: *a}", r"recipe\.yaml, line 1: .*alias"),
        ("bundle.json", '{"format_version": 99}', "format version 99"),
    ],
)
def test_damaged_bundle_is_rejected(model, tmp_path, file, content, message):
    (shutil.copytree(model, tmp_path / "model") / file).write_text(content)
    with pytest.raises(CaptionryError, match=message):
        Captioner.load(tmp_path)
