"""Images inside tar and Parquet files. Such an image's path is the file's path, two slashes, and its position.

The paths sort in file order, which is the fastest order to read them in.
"""

import re
import threading
from collections import OrderedDict
from typing import Any

import pyarrow as pa

from captionry.storage.paths import Location
from captionry.utils.errors import ImageError

_MEMBER_PATH = re.compile(
    r"(.+)//(?:bytes/(?P<offset>\d+)\+(?P<size>\d+)|rows/(?P<group>\d+)/(?P<row>\d+)/(?P<column>.+))"
)
_MAX_CACHED_ROW_GROUPS = 2  # threads that read adjacent rows may be on both sides of a row group boundary

_row_group_cache: OrderedDict[tuple[Any, ...], pa.ChunkedArray] = OrderedDict()
_row_group_cache_lock = threading.Lock()


def build_tar_path(file: Location, offset: int, size: int) -> str:
    return f"{file.path}//bytes/{offset:015}+{size}"


def build_parquet_path(file: Location, group: int, row: int, column: str) -> str:
    """Return the path of an image cell. `row` is relative to the start of the row group."""
    return f"{file.path}//rows/{group:07}/{row:09}/{column}"


def get_container_file(image: Location) -> Location:
    """Return the tar or Parquet file that contains `image`, or `image` if it is a plain file."""
    file_path = get_file_path(image.path)
    return image if file_path == image.path else image.with_path(file_path)


def get_file_path(image_path: str) -> str:
    """Return the path of the tar or Parquet file that contains the image, or `image_path` if it is a plain file."""
    match = _MEMBER_PATH.fullmatch(image_path)
    return match[1] if match else image_path


def read_image_data(image: Location, max_bytes: int) -> bytes | None:
    """Return the content of a plain file or an archive member, or None if it is larger than `max_bytes`."""
    container = get_container_file(image)
    if "\N{REPLACEMENT CHARACTER}" in image.path and not container.is_file():
        raise ImageError("its path is not valid UTF-8")
    member = _MEMBER_PATH.fullmatch(image.path)
    if member and member["column"]:
        cells = _read_row_group(container, int(member["group"]), member["column"])
        cell = cells[int(member["row"])].as_py()
        data = (cell["bytes"] if isinstance(cell, dict) else cell) or b""
        return data if len(data) <= max_bytes else None
    with container.open() as file:
        offset = int(member["offset"]) if member else 0
        size = int(member["size"]) if member else file.size()
        return file.read_at(size, offset) if size <= max_bytes else None


def _read_row_group(file: Location, group: int, column: str) -> pa.ChunkedArray:
    """Read one column of a row group through a cache, because Parquet cannot decode a single row."""
    from pyarrow import parquet

    key = (str(file), file.get_version(), group, column)
    with _row_group_cache_lock:
        if key not in _row_group_cache:
            if len(_row_group_cache) == _MAX_CACHED_ROW_GROUPS:
                _row_group_cache.popitem(last=False)
            with file.open() as stream:
                table = parquet.ParquetFile(stream).read_row_group(group, [column], use_threads=False)
            _row_group_cache[key] = table[column]
        return _row_group_cache[key]
