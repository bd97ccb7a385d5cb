"""Splits inferred from image directories, as in `train/1.jpg`, for caption files that define no splits."""

import numpy as np
import pyarrow as pa
from pyarrow import compute

from captionry.data.columns import TEXT
from captionry.data.example import SPLITS
from captionry.data.readers.split_names import SPLIT_NAMES
from captionry.data.table import ExampleTable
from captionry.utils.formatting import format_count

_SPLIT_DIRECTORY = rf"(?i)(?:^|/)(?P<name>{'|'.join(SPLIT_NAMES)})\d*/"


def assign_directory_splits(examples: ExampleTable) -> tuple[ExampleTable, list[str]]:
    """Return the examples, with splits if all images are in directories of two or more splits, and notes for the user.

    The image names in the captions are tried first, then the resolved paths.
    """
    if examples.is_in("split", SPLITS).any():
        return examples, []
    notes = []
    for field in ("image", "path"):
        is_known = ~examples.is_in(field, [""])
        known_examples = examples[is_known]
        split_indices = _find_split_indices(known_examples.column(field))
        counts = np.bincount(split_indices.drop_null().to_numpy(), minlength=len(SPLITS))
        if np.count_nonzero(counts) < 2:
            continue
        if split_indices.null_count:
            first_name = known_examples[compute.index(split_indices.is_null(), True).as_py()].image
            outside_count = format_count(split_indices.null_count, "image")
            notes = [
                f"Directory names were not used as splits, because of {outside_count} "
                f"outside the split directories, such as {first_name}. Add a split column to set the splits."
            ]
            continue
        all_indices = np.full(len(examples), counts.argmax())  # a missing image needs a split to count as unusable
        all_indices[is_known] = split_indices.to_numpy()
        return examples.with_columns(split=pa.array(SPLITS, TEXT).take(all_indices)), []
    return examples, notes


def _find_split_indices(paths: pa.Array) -> pa.Array:
    """Return the index in `SPLITS` of each path's outermost split directory below the common directory, or null."""
    if not compute.match_substring_regex(paths, _SPLIT_DIRECTORY.replace("/", r"[/\\]")).true_count:
        return pa.nulls(len(paths), pa.int64())
    paths = compute.replace_substring(paths, "\\", "/")
    bounds = compute.min_max(paths).as_py()
    common_directory = bounds["min"].rpartition("/")[0]
    while common_directory and not bounds["max"].startswith(f"{common_directory}/"):
        common_directory = common_directory.rpartition("/")[0]
    relative_paths = compute.utf8_slice_codeunits(paths, len(common_directory))
    names = compute.struct_field(compute.extract_regex(relative_paths, _SPLIT_DIRECTORY), "name")
    name_indices = compute.index_in(compute.utf8_lower(names), pa.array(list(SPLIT_NAMES), TEXT))
    return pa.array([SPLITS.index(split) for split in SPLIT_NAMES.values()]).take(name_indices)
