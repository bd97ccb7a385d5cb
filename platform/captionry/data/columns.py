"""Conversion between Python values and Arrow arrays, in blocks, which bounds the number of live Python objects."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

BLOCK_ROWS = 10_000
TEXT = pa.large_string()  # an array of `pa.string()` is limited to 2 GB

_CONVERSION_BLOCK_ROWS = 1000  # larger blocks survive the young generations and trigger full garbage collections


def iterate_blocks[Item](items: Iterable[Item], size: int = BLOCK_ROWS) -> Iterator[tuple[Item, ...]]:
    """Return `itertools.batched(items, size)`, by default with the block size of table columns."""
    return itertools.batched(items, size)


def build_columns(rows: Iterable[Sequence[Any]], types: dict[str, pa.DataType]) -> dict[str, pa.Array]:
    """Transpose `rows` into contiguous arrays. `take` on a chunked array would concatenate it on every call."""
    chunks = {name: [pa.nulls(0, data_type)] for name, data_type in types.items()}
    for block in itertools.batched(rows, _CONVERSION_BLOCK_ROWS):
        for name, values in zip(types, zip(*block, strict=True), strict=True):
            chunks[name].append(pa.array(values, types[name]))
    return {name: pa.concat_arrays(chunks.pop(name)) for name in types}


def iterate_values(column: pa.Array, rows: np.ndarray | None = None) -> Iterator[Any]:
    """Yield the values of `column` at the indices `rows`, or all values. A null list is yielded as an empty list."""
    row_count = len(column) if rows is None else len(rows)
    for start in range(0, row_count, BLOCK_ROWS):
        block = column.slice(start, BLOCK_ROWS) if rows is None else column.take(rows[start : start + BLOCK_ROWS])
        if pa.types.is_large_list(block.type):
            items = iterate_values(block.flatten())
            for length in np.diff(block.offsets).tolist():
                yield list(itertools.islice(items, length))
        else:
            yield from block.to_numpy(zero_copy_only=False).tolist()  # several times faster than `to_pylist`
