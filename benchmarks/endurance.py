"""The server under overload, oversized requests and sustained load."""

import contextlib
import io
import itertools
import socket
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import psutil
from PIL import ExifTags, Image

from benchmarks import clients, measure
from benchmarks.measure import Table
from benchmarks.serving import CLIENTS, get_model, load_photos
from benchmarks.workload import Workload
from captionry.images import open_image

_HUGE_MEGABYTES = 600
_OVERLOAD = 10
_OVERLOAD_SECONDS = 40
_SOAK_MINUTES = 10
_HUGE_IMAGE_SIZE = (12_000, 12_000)
_HUGE_IMAGE_KINDS = [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("PNG", "I;16"), ("TIFF", "RGB"), ("WEBP", "RGB")]
_CONCURRENT_IMAGE_COUNTS = (1, 8)


def measure_overload(workload: Workload) -> Table:
    yield "Load", "Answers", "Growth of the peak memory"
    yield from measure.run_function(_run_overload, workload, get_model(workload)).results["rows"]


def measure_soak(workload: Workload) -> Table:
    """Of every four requests, one is no image and one is cut short. Each minute, ten uploads break off."""
    yield "Minute", "Requests", "Wrong answers", "Memory"
    yield from measure.run_function(_run_soak, workload, get_model(workload)).results["rows"]


def measure_huge_images(workload: Workload) -> Table:
    """Report the growth of the peak memory for 12000 x 12000 images, in one process and in the server."""
    yield "Image", "Decoded in", *(f"{count} at once" for count in _CONCURRENT_IMAGE_COUNTS)
    for image_format, mode in _HUGE_IMAGE_KINDS:
        data = _encode_huge_image(image_format, mode)
        yield f"{image_format}, {mode}", "One process", *measure.run_function(_measure_decoding, data).results["growth"]
    results = measure.run_function(_measure_serving, get_model(workload), _encode_huge_image("PNG", "RGBA")).results
    yield "PNG, RGBA", "`serve`", *results["growth"]


def _encode_huge_image(image_format: str, mode: str) -> bytes:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = io.BytesIO()
    image = Image.linear_gradient("L").convert(mode).resize(_HUGE_IMAGE_SIZE, Image.Resampling.NEAREST)
    image.save(file, image_format, exif=exif, compression="tiff_adobe_deflate", method=0)
    return file.getvalue()


def _measure_decoding(data: bytes) -> dict[str, Any]:
    results = []
    for count in _CONCURRENT_IMAGE_COUNTS:
        with (
            _measure_memory_growth(lambda: psutil.Process().memory_info().rss) as growth,
            ThreadPoolExecutor(count) as pool,
        ):
            list(pool.map(lambda source: open_image(source, min_side=512), [data] * count))
        results += growth
    return {"growth": results}


def _measure_serving(model: str, data: bytes) -> dict[str, Any]:
    from captionry_jobs.serve import serving

    results = []
    with serving(model, port=0) as url:
        for count in _CONCURRENT_IMAGE_COUNTS:
            with _measure_memory_growth() as growth:
                replies = clients.send_closed_loop(url, [data] * count, count)
            if statuses := {reply.status for reply in replies} - {200}:
                raise RuntimeError(f"Expected status 200; got {statuses}.")
            results += growth
    return {"growth": results}


def _run_overload(workload: Workload, model: str) -> dict[str, Any]:
    from captionry_jobs.serve import serving

    photos = load_photos(workload)
    rows = []
    with serving(model, port=0) as url:
        started = time.perf_counter()
        capacity = len(clients.send_closed_loop(url, photos * 2, CLIENTS)) / (time.perf_counter() - started)
        for name, is_chunked in (("with its length declared", False), ("in chunks", True)):
            with _measure_memory_growth() as growth:
                status = upload_without_reading(url, _HUGE_MEGABYTES, is_chunked)
            rows.append([f"{_HUGE_MEGABYTES} MiB, {name}", status, growth[0]])
        with _measure_memory_growth() as growth:
            replies = clients.send_at_rate(url, photos, _OVERLOAD * capacity, _OVERLOAD_SECONDS)
        answers = ", ".join(
            f"{count:,} x {status} after {statistics.median(r.seconds for r in replies if r.status == status):.3g} s"
            for status, count in sorted(Counter(reply.status for reply in replies).items())
        )
        rows.append([f"{_OVERLOAD} x {capacity:.1f} photos a second for {_OVERLOAD_SECONDS} s", answers, growth[0]])
    return {"rows": rows}


def _run_soak(workload: Workload, model: str) -> dict[str, Any]:
    from captionry_jobs.serve import serving

    photos = load_photos(workload)
    rows = []
    with serving(model, port=0) as url:
        alone = clients.send_closed_loop(url, photos, 1)
        cases: list[tuple[bytes, tuple[int, str | None]]] = []
        for photo, reply in zip(photos, alone, strict=True):
            good = photo, (200, reply.caption)
            cases += [good, (photo[::-1], (400, None)), good, (photo[: len(photo) // 2], (400, None))]
        for minute in range(1, _SOAK_MINUTES + 1):
            for _ in range(10):
                with _connect(url, "Content-Length: 9000000") as connection:
                    connection.sendall(bytes(4_000_000))
            replies = clients.send_closed_loop(url, _cycle_for_one_minute([body for body, _ in cases]), CLIENTS)
            wrong = sum((reply.status, reply.caption) != cases[reply.number % len(cases)][1] for reply in replies)
            rows.append([str(minute), f"{len(replies):,}", str(wrong), f"{_read_server_memory() / 1e9:.2f} GB"])
    return {"rows": rows}


def upload_without_reading(url: str, megabytes: int, is_chunked: bool) -> str:
    """Upload without reading the response until everything is sent, and return the status."""
    piece = b"100000\r\n%b\r\n" % bytes(2**20) if is_chunked else bytes(2**20)
    with _connect(
        url, "Transfer-Encoding: chunked" if is_chunked else f"Content-Length: {megabytes << 20}"
    ) as connection:
        with contextlib.suppress(ConnectionError):
            for _ in range(megabytes):
                connection.sendall(piece)
        return connection.recv(12)[-3:].decode()


def _connect(url: str, header: str) -> socket.socket:
    connection = socket.create_connection((urlsplit(url).hostname, urlsplit(url).port or 80))
    connection.sendall(f"POST /caption HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode())
    return connection


def _cycle_for_one_minute(bodies: list[bytes]) -> Iterator[bytes]:
    end = time.monotonic() + 60
    return itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(bodies))


def _read_server_memory() -> int:
    """The resident size of the server's processes, which is quick to read."""
    return sum(
        measure.map_processes(psutil.Process().children(recursive=True), lambda process: process.memory_info().rss)
    )


@contextlib.contextmanager
def _measure_memory_growth(read_memory: Callable[[], int] = _read_server_memory) -> Iterator[list[str]]:
    """The list gets its one entry when the block ends."""
    samples = [read_memory()]
    ended = threading.Event()
    result = list[str]()

    def watch() -> None:
        while not ended.wait(0.05):
            samples.append(read_memory())

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    yield result
    time.sleep(1)
    ended.set()
    thread.join()
    result.append(f"{(max(samples) - samples[0]) / 1e6:.0f} MB")
