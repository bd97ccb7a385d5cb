"""Names for the images embedded in a Parquet file. Rows that get the same name are merged into one example."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
from pyarrow import parquet

from captionry.data.readers.caption_file import CaptionFile

_INDEX_VERSION = 1
_SAMPLE_ROWS = 256  # a file without repeated paths is hashed completely only if these leading rows repeat an image
_BATCH_ROWS = 64
_DIGEST_LENGTH = 24


class EmbeddedImage(NamedTuple):
    path: str | None = None  # None if the file's paths do not identify its images
    digest: str | None = None  # set if the file has one row for each caption


def assign_image_name(file: CaptionFile, image: EmbeddedImage, row_number: int) -> str:
    """Return the name of the first row that has `image`, which may be in an earlier shard of the same split."""
    name = f"{file.name}/{image.path or f'{row_number:09}'}"
    if image.digest is None:
        return name
    return file.embedded_names.setdefault((file.split_label, image.path, image.digest), name)


def has_image_bytes(table: parquet.ParquetFile, row_group: int, column: str) -> bool:
    """Return whether `row_group` embeds any image. A Hugging Face image struct may contain only a path."""
    metadata = table.metadata.row_group(row_group)
    chunks = (metadata.column(index) for index in range(metadata.num_columns))
    statistics = next((chunk.statistics for chunk in chunks if chunk.path_in_schema == f"{column}.bytes"), None)
    return statistics is None or statistics.null_count != metadata.num_rows


def load_embedded_images(file: CaptionFile, table: parquet.ParquetFile, column: str) -> Iterator[EmbeddedImage]:
    """Return an item for each row, or none if every row is a separate image that is named by its row number."""
    paths: list[str | None] = []
    column_type = table.schema_arrow.field(column).type
    if pa.types.is_struct(column_type) and column_type.get_field_index("path") >= 0:
        paths = table.read([f"{column}.path"]).flatten().column(0).to_pylist()
        if len(set(paths)) == len(paths) or not has_image_bytes(table, 0, column):
            return map(EmbeddedImage, paths)
    index = file.load_index(lambda: _build_index(table, column, paths), _INDEX_VERSION, "embedded images", column)
    return itertools.starmap(EmbeddedImage, index)


def _build_index(table: parquet.ParquetFile, column: str, paths: list[str | None]) -> list[EmbeddedImage]:
    """Return the images of a table with one row for each caption, or an empty list if each row is a separate image."""
    remaining_digests = _compute_digests(table, column)
    digests = list(itertools.islice(remaining_digests, _SAMPLE_ROWS))
    may_use_paths = bool(paths) and all(paths) and _has_one_image_per_path(paths, digests)
    if not may_use_paths and not _count_repeated_rows(digests):
        return []
    digests += remaining_digests
    if may_use_paths and _has_one_image_per_path(paths, digests):
        return list(map(EmbeddedImage, paths, digests))
    # A few identical images are duplicates in the data, which stay separate examples as identical files do.
    if 2 * _count_repeated_rows(digests) <= len(digests) - digests.count(None):
        return []
    return [EmbeddedImage(digest=digest) for digest in digests]


def _compute_digests(table: parquet.ParquetFile, column: str) -> Iterator[str | None]:
    for row_group in range(table.num_row_groups):
        for batch in table.iter_batches(_BATCH_ROWS, row_groups=[row_group], columns=[column], use_threads=False):
            for cell in batch[column].to_pylist():
                data = cell["bytes"] if isinstance(cell, dict) else cell
                yield hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH] if isinstance(data, bytes) and data else None


def _has_one_image_per_path(paths: list[str | None], digests: list[str | None]) -> bool:
    """Return whether equal paths have equal digests. `digests` may cover only the leading rows."""
    return len(set(zip(paths, digests, strict=False))) == len(set(paths[: len(digests)]))


def _count_repeated_rows(digests: list[str | None]) -> int:
    return sum(count for digest, count in Counter(digests).items() if digest and count > 1)
