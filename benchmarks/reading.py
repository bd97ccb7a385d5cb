"""Reading caption files of COCO's size, and of ten times that."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import measure
from benchmarks.measure import Table
from benchmarks.workload import Workload
from captionry.config.sections import DataSettings
from captionry.data import read_captions

_COCO_CAPTIONS = 600_000
_CAPTIONS_PER_IMAGE = 5


def measure_reading(workload: Workload) -> Table:
    """From the file to the table with its splits cut. No image exists."""
    yield "Layout", "Captions", "File", "Seconds", "Peak memory"
    for name, count in [(name, _COCO_CAPTIONS * times) for name in _WRITERS for times in (1, 10)]:
        file = workload.scratch / "reading" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("w") as text:
            text.writelines(_WRITERS[name](count))
        measured = measure.run_function(_read, file)
        size = file.stat().st_size
        file.unlink()
        read = measured.results
        yield (
            name,
            f"{read['captions']:,}",
            f"{size / 1e6:.0f} MB",
            f"{read['seconds']:.1f}",
            f"{read['peak'] / 1e9:.1f} GB",
        )


def _read(file: Path) -> dict[str, Any]:
    started = time.perf_counter()
    captions = int(read_captions(file, DataSettings()).examples.count_captions().sum())
    return {"captions": captions, "seconds": time.perf_counter() - started, "peak": measure.get_peak_resident_bytes()}


def _generate_rows(count: int) -> Iterator[tuple[int, str, str]]:
    """An image's captions lie far apart, as in COCO's file."""
    for number in range(count):
        image = number % (count // _CAPTIONS_PER_IMAGE)
        yield image, f"{image:012}.jpg", f"A man, number {number}, is riding a wave on top of a surfboard."


def _join_entries(entries: Iterator[dict[str, Any]]) -> Iterator[str]:
    return ("," * bool(number) + json.dumps(entry) for number, entry in enumerate(entries))


def _generate_coco(count: int) -> Iterator[str]:
    about = {"license": 3, "height": 360, "width": 640, "date_captured": "2013-11-14 11:18:45"}
    images = range(count // _CAPTIONS_PER_IMAGE)
    yield '{"images": ['
    yield from _join_entries(
        {"id": n, "file_name": f"{n:012}.jpg", "coco_url": f"{n:060}", "flickr_url": f"{n:070}", **about}
        for n in images
    )
    yield '], "annotations": ['
    yield from _join_entries(
        {"image_id": image, "id": n, "caption": text} for n, (image, _, text) in enumerate(_generate_rows(count))
    )
    yield "]}"


def _generate_csv(count: int) -> Iterator[str]:
    yield "image,caption\n"
    yield from (f'{name},"{text}"\n' for _, name, text in _generate_rows(count))


def _json_lines(count: int) -> Iterator[str]:
    return (json.dumps({"file_name": name, "text": text}) + "\n" for _, name, text in _generate_rows(count))


def _generate_tokens(count: int) -> Iterator[str]:
    return (f"{name}#0\t{text}\n" for _, name, text in _generate_rows(count))


_WRITERS = {
    "coco.json": _generate_coco,
    "table.csv": _generate_csv,
    "table.jsonl": _json_lines,
    "flickr.token": _generate_tokens,
}
