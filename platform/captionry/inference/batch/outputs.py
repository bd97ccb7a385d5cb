"""Writing rows `{"image", "caption"}` and `{"image", "error"}` to one file."""

import csv
import io
import json
import posixpath
import re
from collections.abc import Iterable
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import parquet

from captionry.data.columns import iterate_blocks
from captionry.storage.overwrite import require_writable
from captionry.storage.paths import Location, PathLike
from captionry.utils.errors import CaptionryError
from captionry.utils.spreadsheets import escape_formula

Row = dict[str, Any]

_SCHEMA = pa.schema([("image", pa.string()), ("caption", pa.string()), ("error", pa.string())])
_SCORE_FIELDS = [pa.field("log_probability", pa.float64()), pa.field("confidence", pa.float64())]
_COCO_FILE_NAME_PATTERN = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{12})\.jpg")


class OutputFile:
    """A file of rows, written atomically in the format that its suffix names."""

    def __init__(self, path: PathLike, overwrite: bool, scores: bool = False) -> None:
        self._schema = pa.schema([*_SCHEMA, *_SCORE_FIELDS]) if scores else _SCHEMA
        self.file = Location.from_uri(path)
        self._overwrite = overwrite
        self._suffix = posixpath.splitext(self.file.name)[1].lower()
        if self._suffix not in _WRITERS:  # `--output *.jpg` would overwrite an image
            raise CaptionryError(f"--output must end in one of {', '.join(_WRITERS)}; got {self.file}.")

    def write(self, rows: Iterable[Row]) -> None:
        with self.file.open_atomic_writer() as stream:
            _WRITERS[self._suffix](rows, self._schema, stream)
            require_writable([self.file], self._overwrite)  # it may have been created since the caller's check


def _encode_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def _write_json_lines(rows: Iterable[Row], schema: pa.Schema, stream: BinaryIO) -> None:
    for row in rows:
        stream.write(_encode_json(row) + b"\n")


def _write_csv(rows: Iterable[Row], schema: pa.Schema, stream: BinaryIO) -> None:
    text = io.TextIOWrapper(stream, "utf-8-sig", newline="")  # Excel needs the BOM to detect UTF-8
    writer = csv.DictWriter(text, schema.names)
    writer.writeheader()
    writer.writerows({name: escape_formula(value) for name, value in row.items()} for row in rows)
    text.detach()


def _write_parquet(rows: Iterable[Row], schema: pa.Schema, stream: BinaryIO) -> None:
    with parquet.ParquetWriter(stream, schema) as writer:
        for block in iterate_blocks(rows):
            writer.write_table(pa.Table.from_pylist(block, schema))


def _write_coco(rows: Iterable[Row], schema: pa.Schema, stream: BinaryIO) -> None:
    """Write COCO's results format, which requires a caption in every entry and numeric ids for COCO's images."""
    stream.write(b"[")
    separator = b"\n"
    for row in rows:
        coco_match = _COCO_FILE_NAME_PATTERN.fullmatch(posixpath.basename(row["image"]))
        image_id = int(coco_match[1]) if coco_match else row["image"]
        fields = {name: value for name, value in row.items() if name != "image"}
        stream.write(separator + _encode_json({"image_id": image_id, "caption": ""} | fields))
        separator = b",\n"
    stream.write(b"\n]\n")


_WRITERS = {".jsonl": _write_json_lines, ".csv": _write_csv, ".parquet": _write_parquet, ".json": _write_coco}
