"""The feature store: Parquet shards, in one directory for each encoder.

A shard's `features` column is one uncompressed page of fixed-size values. Any Parquet reader can open it, and a row can
also be read alone at a known offset, so training shuffles the whole data set without loading or copying it.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from pyarrow import compute, parquet

from captionry.data import ExampleTable
from captionry.encoders.features import Features, FeatureShape
from captionry.encoders.spec import EncoderSpec
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.format_versions import check_format
from captionry.storage.paths import Location, map_concurrently
from captionry.utils.errors import CaptionryError

FORMAT_VERSION = 1
SHARD_ROWS = 256
_VALUE_DTYPE = "<f2"  # little-endian float16
_BYTES_PER_VALUE = 2
_FEATURES_COLUMN_INDEX = 2


@dataclass(frozen=True)
class FeatureReader:
    """An `InputSource` that reads from the store. It holds only offsets, so it is cheap to send to every worker."""

    directory: Location
    shape: FeatureShape
    shard_names: list[str]
    shards: np.ndarray  # [images], indices into shard_names
    offsets: np.ndarray  # [images], in bytes from the start of the shard

    def __len__(self) -> int:
        return len(self.shards)

    def read(self, indices: Sequence[int] | np.ndarray) -> Features:
        shard_indices = self.shards[indices]
        offsets = self.offsets[indices]
        flat = np.empty((len(shard_indices), self.shape.values), _VALUE_DTYPE)

        def read_shard_rows(shard_index: int) -> None:
            with (self.directory / self.shard_names[shard_index]).open() as file:
                for row in np.flatnonzero(shard_indices == shard_index):
                    flat[row] = np.frombuffer(file.read_at(flat[row].nbytes, offsets[row]), _VALUE_DTYPE)

        map_concurrently(self.directory, read_shard_rows, np.unique(shard_indices))
        return Features.from_flat(torch.from_numpy(flat), self.shape)


class FeatureStore:
    """The features of one encoder, by image fingerprint."""

    def __init__(self, store: Location, encoder: EncoderSpec) -> None:
        self.encoder = encoder
        self.directory = store / "features" / encoder.key

    def write(self, fingerprints: list[str], paths: list[str], features: Features) -> None:
        """Add one shard atomically. Its name is a hash of `fingerprints`, so a repeated write adds no duplicates."""
        values = features.to_flat().numpy().astype(_VALUE_DTYPE, copy=False)
        row_bytes = values[0].nbytes
        row_type = pa.binary(row_bytes)
        metadata = {"format_version": FORMAT_VERSION, "shape": features.shape, "encoder": self.encoder.model_dump()}
        schema = pa.schema(
            [("fingerprint", pa.string()), ("path", pa.string()), pa.field("features", row_type, nullable=False)],
            metadata={"captionry": json.dumps(metadata)},
        )
        column = pa.FixedSizeBinaryArray.from_buffers(row_type, len(values), [None, pa.py_buffer(values)])
        sink = pa.BufferOutputStream()
        parquet.write_table(
            pa.table([fingerprints, paths, column], schema=schema),
            sink,
            compression="none",
            use_dictionary=False,
            write_statistics=False,
            data_page_size=2 * values.nbytes,
        )
        content = sink.getvalue()
        first_offset = _get_first_row_offset(parquet.read_metadata(pa.BufferReader(content)), row_bytes)
        if not content.slice(first_offset, values.nbytes).equals(pa.py_buffer(values)):
            raise RuntimeError(f"pyarrow {pa.__version__} did not write the features as one plain-encoded page.")
        (self.directory / f"{compute_cache_key(fingerprints)}.parquet").write_bytes(content)

    def read_index(self) -> "FeatureIndex":
        """Read the footer and the fingerprints of every shard."""
        names = sorted(name for name in self.directory.list_files() if name.endswith(".parquet"))
        shards = map_concurrently(self.directory, _read_shard_metadata, [self.directory / name for name in names])
        return FeatureIndex(
            directory=self.directory,
            shape=shards[0].shape if shards else FeatureShape(0, 0, 0),
            shard_names=names,
            fingerprints=pa.chunked_array([shard.fingerprints for shard in shards], pa.string()),
            first_rows=np.cumsum([0, *(len(shard.fingerprints) for shard in shards)]),
            first_offsets=np.array([shard.first_offset for shard in shards], np.int64),
        )


@dataclass(frozen=True)
class FeatureIndex:
    """A snapshot of the images in a `FeatureStore`."""

    directory: Location
    shape: FeatureShape
    shard_names: list[str]
    fingerprints: pa.ChunkedArray  # of all shards, concatenated
    first_rows: np.ndarray  # [shards + 1], indices into fingerprints
    first_offsets: np.ndarray  # [shards], in bytes

    def select_missing(self, examples: ExampleTable) -> ExampleTable:
        """Return the examples that have no features in the store."""
        return examples[self._find_rows(examples) < 0]

    def build_reader(self, examples: ExampleTable) -> FeatureReader:
        """Return a reader of the features of `examples`, in their order. Raise if any is missing."""
        rows = self._find_rows(examples)
        if (rows < 0).any():
            raise CaptionryError(
                f"{self.directory} lacks the features of {examples[rows < 0][0].image}. Check that every node writes "
                "to this store, and that no other process deletes from it."
            )
        shard_indices = np.searchsorted(self.first_rows, rows, "right") - 1
        rows_in_shard = rows - self.first_rows[shard_indices]
        offsets = self.first_offsets[shard_indices] + rows_in_shard * self.shape.values * _BYTES_PER_VALUE
        return FeatureReader(self.directory, self.shape, self.shard_names, shard_indices, offsets)

    def _find_rows(self, examples: ExampleTable) -> np.ndarray:
        """Return each example's index into `fingerprints`, or -1 if it is missing."""
        return compute.index_in(examples.column("fingerprint"), self.fingerprints).fill_null(-1).to_numpy()


class _ShardMetadata(NamedTuple):
    shape: FeatureShape
    fingerprints: pa.Array
    first_offset: int


def _read_shard_metadata(location: Location) -> _ShardMetadata:
    try:
        with location.open() as file:
            shard = parquet.ParquetFile(file)
            metadata = json.loads(shard.schema_arrow.metadata[b"captionry"])
            check_format(metadata["format_version"], FORMAT_VERSION, str(location))
            fingerprints = shard.read(["fingerprint"], use_threads=False).column(0).combine_chunks()
    except (pa.ArrowInvalid, KeyError, TypeError) as error:
        raise CaptionryError(f"{location} is damaged. Delete it; its images will be extracted again.") from error
    shape = FeatureShape(*metadata["shape"])
    return _ShardMetadata(shape, fingerprints, _get_first_row_offset(shard.metadata, shape.values * _BYTES_PER_VALUE))


def _get_first_row_offset(metadata: parquet.FileMetaData, row_bytes: int) -> int:
    """The rows are the last bytes of their column chunk, after the page header."""
    column = metadata.row_group(0).column(_FEATURES_COLUMN_INDEX)
    return column.data_page_offset + column.total_compressed_size - metadata.num_rows * row_bytes
