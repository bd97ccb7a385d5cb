"""A persistent mapping from fingerprints to strings, as Parquet files in the store."""

from typing import Literal

import pyarrow as pa
from pyarrow import compute, parquet

from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.format_versions import check_format
from captionry.storage.paths import Location, map_concurrently
from captionry.utils.errors import CaptionryError

FORMAT_VERSION = 1
REGISTRY_KEY = compute_cache_key("fingerprint registry")  # of the readings that map images to adopted fingerprints
_MAX_FILE_ROWS = 100_000
_VALUE_COLUMN_BY_KIND = {"captions": "caption", "readings": "reading"}


class ResultCache:
    """The kind `captions` caches a model's output. `readings` caches values derived from reading data files."""

    def __init__(self, store: Location, kind: Literal["captions", "readings"], key: str) -> None:
        self.directory = store / kind / key
        fields = [(name, pa.large_string()) for name in ("fingerprint", _VALUE_COLUMN_BY_KIND[kind])]
        self._schema = pa.schema(fields, {"format_version": str(FORMAT_VERSION)})

    def write(self, texts: dict[str, str]) -> None:
        """Write a mapping from fingerprints to texts."""
        self.write_columns(pa.array(list(texts), pa.large_string()), pa.array(list(texts.values()), pa.large_string()))

    def write_columns(self, fingerprints: pa.Array, texts: pa.Array) -> None:
        """Write the text of each fingerprint, in files of at most `_MAX_FILE_ROWS` rows."""
        table = pa.table([fingerprints, texts], schema=self._schema)
        for start in range(0, len(table), _MAX_FILE_ROWS):
            rows = table.slice(start, _MAX_FILE_ROWS)
            sink = pa.BufferOutputStream()
            parquet.write_table(rows, sink)
            name = compute_cache_key(rows["fingerprint"].to_pylist())
            (self.directory / f"{name}.parquet").write_bytes(sink.getvalue())

    def find(self, fingerprints: pa.Array) -> pa.Array:
        """Return the cached text for each of `fingerprints`, or null for a cache miss."""
        files = [self.directory / name for name in self.directory.list_files() if name.endswith(".parquet")]
        tables = map_concurrently(self.directory, _read_table, files)
        batches = [batch for table in tables for batch in table.to_batches()]
        cached = pa.Table.from_batches(batches, self._schema)
        return cached.column(1).combine_chunks().take(compute.index_in(fingerprints, cached["fingerprint"]))


def _read_table(location: Location) -> pa.Table:
    try:
        with location.open() as file:
            table = parquet.ParquetFile(file).read(use_threads=False)
        check_format(int(table.schema.metadata[b"format_version"]), FORMAT_VERSION, str(location))
    except (pa.ArrowInvalid, KeyError, TypeError) as error:
        raise CaptionryError(f"{location} is damaged. Delete it; its results will be recomputed.") from error
    return table
