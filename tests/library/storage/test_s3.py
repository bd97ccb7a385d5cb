"""S3 access through a proxy that injects faults."""

import pickle
import signal
import subprocess
import sys
import uuid

import pytest

from captionry import CaptionryError
from captionry.config.sections import DataSettings
from captionry.data import read_dataset
from captionry.data.check import find_unreadable_images
from captionry.inference.batch.inputs import list_images, open_path
from captionry.storage.paths import Location
from captionry.utils.errors import ImageError, WriteError
from captionry.utils.events import ignore_event
from support.factories import build_noise_image, encode_image
from support.fault_proxy import run_fault_proxy
from support.layouts import encode_parquet, encode_tar
from support.servers import BUCKET

IMAGE = encode_image(build_noise_image(), "BMP")


@pytest.fixture
def proxy(s3, monkeypatch):
    with run_fault_proxy(s3["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def uri():
    return f"{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def one_retry(monkeypatch):
    monkeypatch.setattr("captionry.storage.s3.MAX_RETRIES", 1)


def write_dataset(uri):
    for index in range(3):
        Location.from_uri(f"{uri}/{index}.bmp").write_bytes(encode_image(build_noise_image(seed=index), "BMP"))
        Location.from_uri(f"{uri}/{index}.txt").write_bytes(b"a picture")


def write_streaming(file, data):
    with file.open_atomic_writer() as stream:
        stream.write(data)


def test_interrupted_streaming_write_keeps_previous_object(s3, uri):
    file = Location.from_uri(f"{uri}/captions.jsonl")
    file.write_bytes(b"old")

    def write_until_interrupted():
        with file.open_atomic_writer() as stream:
            stream.write(b"first row")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_until_interrupted()
    assert file.read_bytes() == b"old"
    assert list(file.parent.list_files()) == ["captions.jsonl"]


def test_sigint_during_write_commits_no_empty_object(proxy, uri):
    file = Location.from_uri(f"{uri}/search.json")
    file.write_bytes(b"old")

    def interrupt_upload_start(method, path):
        if path.endswith(("?uploads", "?uploads=")):
            writer.send_signal(signal.SIGINT)

    # The writer is another process: Arrow can close a stream while holding the GIL, which would block the proxy.
    script = f"""
import signal
from captionry.storage.paths import Location
signal.signal(signal.SIGINT, signal.default_int_handler)
Location.from_uri("{file}").write_bytes(b"new")
"""
    proxy.choose_fault = interrupt_upload_start
    with subprocess.Popen([sys.executable, "-c", script]) as writer:
        assert writer.wait() == -signal.SIGINT
    assert file.read_bytes() in (b"old", b"new")
    assert list(file.parent.list_files()) == ["search.json"]


@pytest.mark.parametrize("write", [Location.write_bytes, write_streaming])
def test_failed_part_upload_keeps_previous_object(proxy, uri, one_retry, write):
    file = Location.from_uri(f"{uri}/checkpoint.pt")
    file.write_bytes(b"old")
    proxy.inject_faults("503", "PUT", "partNumber=", 100)
    with pytest.raises(WriteError, match=file.name):
        write(file, b"new")
    assert file.read_bytes() == b"old"
    assert list(file.parent.list_files()) == ["checkpoint.pt"]


@pytest.mark.parametrize(
    ("fault", "method", "count"),
    [
        ("503", "HEAD", 4),
        ("503", "GET", 4),
        ("503", "PUT", 4),
        ("503", "POST", 4),
        ("reset", "GET", 5),
        ("truncate", "GET", 4),
        pytest.param("timeout", "GET", 4, marks=pytest.mark.slow),
    ],
)
def test_unpickled_location_retries_transient_errors(proxy, uri, fault, method, count):
    file = pickle.loads(pickle.dumps(Location.from_uri(f"{uri}/a.bmp")))
    proxy.inject_faults(fault, method, "a.bmp", count)
    file.write_bytes(IMAGE)
    assert file.read_bytes() == IMAGE
    assert not proxy.remaining_faults


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_outage_is_not_reported_as_image_error(proxy, uri, one_retry, tmp_path, method):
    write_dataset(uri)
    dataset = read_dataset(uri, DataSettings())
    proxy.inject_faults("503", method, "1.bmp", 100)
    with pytest.raises(CaptionryError, match=f"storage service .*{uri}/1.bmp") as raised:
        find_unreadable_images(dataset.examples, dataset.image_root, ignore_event)
    assert not isinstance(raised.value, ImageError)
    with pytest.raises(CaptionryError, match="storage service"):
        read_dataset(uri, DataSettings(), store=Location.from_uri(tmp_path))


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("tar", encode_tar({"0.bmp": IMAGE, "0.txt": "a picture"})),
        ("parquet", encode_parquet([{"image": IMAGE, "caption": "a picture"}])),
    ],
    ids=["tar", "parquet"],
)
def test_outage_does_not_drop_shard(proxy, uri, one_retry, suffix, content):
    for name in "ab":
        Location.from_uri(f"{uri}/{name}.{suffix}").write_bytes(content)
    proxy.inject_faults("503", "GET", f"b.{suffix}", 100)
    with pytest.raises(CaptionryError, match="storage service"):
        read_dataset(uri, DataSettings())


def test_digests_are_cached_by_etag(proxy, uri, tmp_path):
    def read_fingerprints():
        return list(
            read_dataset(uri, DataSettings(), store=Location.from_uri(tmp_path)).examples.iterate_column("fingerprint")
        )

    write_dataset(uri)
    before = read_fingerprints()
    Location.from_uri(f"{uri}/2.bmp").write_bytes(encode_image(build_noise_image(seed=9), "BMP"))
    proxy.requests.clear()
    after = read_fingerprints()
    assert after[:2] == before[:2]
    assert after[2] != before[2]
    assert [path[-5:] for method, path in proxy.requests if method == "GET" and path.endswith(".bmp")] == ["2.bmp"]


@pytest.mark.parametrize("name", ["a#1", "a b", "caf\u00e9", "100%", "a%20b", "a+b", "why?"])
def test_key_is_literal(s3, uri, name):
    file_uri = f"{uri}/{name}/{name}.bmp"
    file = Location.from_uri(file_uri)
    assert str(file) == file_uri
    file.write_bytes(IMAGE)
    assert list(Location.from_uri(uri).list_files()) == [f"{name}/{name}.bmp"]
    assert list(list_images([f"{uri}/{name}"]).iterate_column("path")) == [file_uri]
    assert open_path(file_uri).read_bytes() == IMAGE
