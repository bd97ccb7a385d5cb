"""The table of examples, stored as Arrow columns because millions of Python objects would take gigabytes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
import pyarrow as pa
from pyarrow import compute

from captionry.data.columns import TEXT, build_columns, iterate_values
from captionry.data.example import Example

# In the order of the fields of `Example`.
_COLUMN_TYPES = {
    "image": TEXT,
    "image_id": TEXT,  # JSON, because it is an integer or a string; null if it equals `image`
    "captions": pa.large_list(TEXT),
    "split": TEXT,
    "directory": TEXT,
    "path": TEXT,
    "fingerprint": TEXT,
    "crop": pa.large_list(pa.float64()),
    "size": pa.int64(),
    "groups": pa.large_list(TEXT),
    "digest": TEXT,
    "stat_fingerprint": TEXT,
}
_MERGE_KEY = ("image", "directory", "image_id", "split")


class ExampleTable(Sequence[Example]):
    """An immutable sequence of examples. Indexing with a slice, a mask or an index array shares the columns."""

    def __init__(self, columns: dict[str, pa.Array], rows: np.ndarray | None = None) -> None:
        self._columns = columns
        self._rows = np.arange(len(columns["image"])) if rows is None else rows

    @classmethod
    def from_rows(cls, examples: Iterable[Example]) -> ExampleTable:
        rows = (
            (example.image, None if example.image_id == example.image else json.dumps(example.image_id), *example[2:])
            for example in examples
        )
        return cls(build_columns(rows, _COLUMN_TYPES))

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Example]:
        for row in zip(*map(self.iterate_column, _COLUMN_TYPES), strict=True):
            image, id_json, captions, split, directory, path, fingerprint, crop, size, groups, *hashes = row
            yield Example(
                image,
                image if id_json is None else json.loads(id_json),
                captions,
                split,
                directory,
                path,
                fingerprint,
                tuple(crop) or None,
                size,
                tuple(groups),
                *hashes,
            )

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray) -> ExampleTable: ...
    def __getitem__(self, index: int | slice | np.ndarray) -> Example | ExampleTable:
        if isinstance(index, slice | np.ndarray):
            return ExampleTable(self._columns, self._rows[index])
        return next(iter(ExampleTable(self._columns, self._rows[[index]])))

    def iterate_column(self, field: str) -> Iterator[Any]:
        """Iterate over the values of `field`, which is faster than constructing each `Example`."""
        return iterate_values(self._columns[field], self._rows)

    def column(self, field: str) -> pa.Array:
        """Return the values of `field` as an Arrow array."""
        return self._columns[field].take(self._rows)

    def is_in(self, field: str, values: Iterable[str | None]) -> np.ndarray:
        """Return a mask of the examples whose `field` is in `values`."""
        mask = compute.is_in(self._columns[field], pa.array(list(values), TEXT))
        return mask.to_numpy(zero_copy_only=False)[self._rows]

    def encode_column(self, field: str, values: Iterable[str | None]) -> np.ndarray:
        """Return the index in `values` of each example's `field`."""
        return compute.index_in(self.column(field), pa.array(list(values), TEXT)).to_numpy()

    def find_longest_caption(self) -> tuple[int, int]:
        """Return the index of the example with the longest caption, and that caption's length in characters."""
        captions = self.column("captions")
        lengths = compute.utf8_length(captions.flatten()).to_numpy()
        example_indices = compute.list_parent_indices(captions).to_numpy()
        return int(example_indices[lengths.argmax()]), int(lengths.max())

    def count_captions(self) -> np.ndarray:
        """Return the number of captions of each example."""
        return np.diff(self._columns["captions"].offsets)[self._rows]

    def with_columns(self, **columns: pa.Array) -> ExampleTable:
        """Return a table in which `columns`, with one value for each example, replace the fields of those names."""
        has_all_rows = np.array_equal(self._rows, np.arange(len(self._columns["image"])))
        unchanged_columns = {
            field: self._columns[field] if has_all_rows else self.column(field)
            for field in _COLUMN_TYPES
            if field not in columns
        }
        return ExampleTable(unchanged_columns | columns)

    def argsort_by(self, *fields: str) -> np.ndarray:
        """Return the indices of a stable sort by `fields`."""
        keys = pa.record_batch({field: self.column(field) for field in fields})
        return compute.sort_indices(keys, [(field, "ascending") for field in fields]).to_numpy()

    def drop_duplicates(self, field: str) -> ExampleTable:
        """Keep the first example for each value of `field`."""
        order = self.argsort_by(field)
        is_first = _differs_from_previous(self[order].column(field))
        return self[np.sort(order[is_first])]

    def merge_by_image(self) -> ExampleTable:
        """Sort by image, and merge the rows of each image into its first row, concatenating captions and groups."""
        sorted_table = self[self.argsort_by(*_MERGE_KEY)]
        is_first = np.logical_or.reduce([_differs_from_previous(sorted_table.column(field)) for field in _MERGE_KEY])

        def concatenate_lists(field: str) -> pa.Array:
            lists = sorted_table.column(field)
            offsets = lists.offsets.to_numpy()[np.append(is_first, True)]
            return pa.LargeListArray.from_arrays(offsets, lists.values)

        first_rows = sorted_table[np.flatnonzero(is_first)]
        return first_rows.with_columns(captions=concatenate_lists("captions"), groups=concatenate_lists("groups"))

    def drop_wordless_captions(self) -> ExampleTable:
        """Remove the captions that contain no letter or digit. The number of examples is unchanged."""
        captions = self._columns["captions"]
        has_word = compute.match_substring_regex(captions.values, r"[\pL\pN]").to_numpy(zero_copy_only=False)
        if has_word.all():
            return self
        offsets = np.append(0, has_word.cumsum())[captions.offsets.to_numpy()]
        filtered_captions = pa.LargeListArray.from_arrays(offsets, captions.values.filter(has_word))
        return ExampleTable(self._columns | {"captions": filtered_captions}, self._rows)


def _differs_from_previous(values: pa.Array) -> np.ndarray:
    """Return a mask of the first element of each run of equal strings. Null equals the empty string."""
    values = values.fill_null("")
    mask = np.ones(len(values), bool)
    mask[1:] = compute.not_equal(values[1:], values[:-1]).to_numpy(zero_copy_only=False)
    return mask
