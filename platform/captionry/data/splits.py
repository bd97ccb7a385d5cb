"""Generation of the splits that a dataset lacks."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from captionry.config.sections import DataSettings
from captionry.data.columns import TEXT
from captionry.data.duplicates import DuplicateFinder, find_connected_components, link_by_group
from captionry.data.example import SPLITS, Split
from captionry.data.table import ExampleTable
from captionry.storage.cache_keys import KEY_LENGTH, compute_cache_key
from captionry.storage.paths import Location
from captionry.utils.errors import CaptionryError

_SPLIT_VALUES = (None, *SPLITS)  # a split code is an index into this tuple
_TRAIN_CODE = _SPLIT_VALUES.index("train")
_HOLDOUT_SPLITS: tuple[Split, ...] = ("test", "val")
_SOURCE_PRIORITY: tuple[Split | None, ...] = ("train", None, "val", "test")


class SplitAssignment(NamedTuple):
    examples: ExampleTable
    notes: list[str]  # one for each split that was missing or was divided
    empty_split_causes: dict[str, str]  # the cause for each split that could not be generated


def find_missing_splits(examples: ExampleTable) -> list[Split]:
    return [split for split in SPLITS if not examples.is_in("split", [split]).any()]


def complete_splits(examples: ExampleTable, settings: DataSettings, root: Location) -> SplitAssignment:
    """Generate the missing splits from one source split. Duplicates and the images of a group share a split."""
    missing_splits = find_missing_splits(examples)
    if not missing_splits:
        return SplitAssignment(examples, [], {})
    order = compute_shuffled_order(examples, settings.seed)
    input_codes = examples.encode_column("split", _SPLIT_VALUES)[order]
    group_links = link_by_group(examples[order])
    if settings.group_column and not len(group_links.indices):
        raise CaptionryError(f"Column '{settings.group_column}' is empty for every image. Check --group-column.")
    source_split = next(split for split in _SOURCE_PRIORITY if _SPLIT_VALUES.index(split) in input_codes)
    holdout_splits = [split for split in _HOLDOUT_SPLITS if split in missing_splits or split == source_split]
    if not settings.holdout_share:
        return _assign_to_train(examples, source_split, holdout_splits)
    is_source = input_codes == _SPLIT_VALUES.index(source_split)
    source_count = is_source.sum()
    holdout_size = max(1, min(settings.holdout_max, round(source_count * settings.holdout_share)))

    # Only duplicates of held-out images are hashed. Each new duplicate can change the assignment, so it is repeated.
    duplicate_finder = DuplicateFinder(examples[order], root)
    while True:
        components = find_connected_components(len(order), group_links, duplicate_finder.get_links())
        codes = _assign_components(input_codes, is_source, components, holdout_splits, holdout_size)
        is_held_out = (codes != _TRAIN_CODE) & (is_source | (source_split != "train"))
        if not duplicate_finder.hash_candidates(is_held_out):
            break

    origin = (
        f"the {source_count:,} {source_split} images" if source_split else f"the {source_count:,} unassigned images"
    )
    generated_splits = [*holdout_splits, "train"] if "train" in missing_splits else holdout_splits
    notes = []
    causes: dict[str, str] = {}
    for split in generated_splits:
        image_count = np.sum(is_source & (codes == _SPLIT_VALUES.index(split)))
        if not image_count:
            causes[split] = (
                f"Cannot generate the {split} split from {origin}: too few independent image groups remain. "
                "Identical images, and images with the same data.group_column value, form one group."
            )
            notes.append(causes[split])
        elif split == "train":
            notes.append(f"The train split is not official: the other {image_count:,} of {origin}.")
        else:
            notes.append(
                f"The {split} split is not official: {image_count:,} of {origin}, sampled with seed {settings.seed}."
            )
    return SplitAssignment(_set_split_codes(examples, codes[order.argsort()]), notes, causes)


def compute_shuffled_order(examples: ExampleTable, *seed: int) -> np.ndarray:
    """Return the indices sorted by a hash of the image name, which is stable under reordered or added rows."""
    hashes = (compute_cache_key(*seed, image) for image in examples.iterate_column("image"))
    return np.fromiter(hashes, f"S{KEY_LENGTH}").argsort(stable=True)


def _assign_to_train(
    examples: ExampleTable, source_split: Split | None, holdout_splits: list[Split]
) -> SplitAssignment:
    """Move all images of `source_split` to the train split, and leave `holdout_splits` empty."""
    codes = examples.encode_column("split", _SPLIT_VALUES).copy()
    codes[codes == _SPLIT_VALUES.index(source_split)] = _TRAIN_CODE
    causes: dict[str, str] = {
        split: f"No {split} split is generated, because data.holdout_share is 0." for split in holdout_splits
    }
    return SplitAssignment(_set_split_codes(examples, codes), list(causes.values()), causes)


def _set_split_codes(examples: ExampleTable, codes: np.ndarray) -> ExampleTable:
    return examples.with_columns(split=pa.array(_SPLIT_VALUES, TEXT).take(codes))


def _assign_components(
    input_codes: np.ndarray,
    is_source: np.ndarray,
    components: np.ndarray,
    holdout_splits: list[Split],
    holdout_size: int,
) -> np.ndarray:
    """Assign connected components to each of `holdout_splits` in order, and the remainder to the train split.

    A component with a member outside `is_source` keeps its `input_codes`. All arrays have the shape [examples].
    """
    is_assignable = is_source & ~np.isin(components, components[~is_source])
    codes = np.where(is_assignable, _TRAIN_CODE, input_codes)
    available, sizes = np.unique(components[is_assignable], return_counts=True)
    order = np.where(sizes > holdout_size, sizes, 0).argsort(stable=True)  # oversized components are assigned last
    available = available[order]
    sizes = sizes[order]
    for split_index, split in enumerate(holdout_splits):
        reserved_count = len(holdout_splits) - split_index  # one component for each later split, including train
        max_count = max(0, len(available) - reserved_count)
        component_count = min(max_count, sizes.cumsum().searchsorted(holdout_size) + 1)
        codes[np.isin(components, available[:component_count])] = _SPLIT_VALUES.index(split)
        available = available[component_count:]
        sizes = sizes[component_count:]
    return codes
