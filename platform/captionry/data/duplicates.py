"""Detection of images that must share a split: identical files, and images of the same group."""

from typing import Any, NamedTuple

import numpy as np
from pyarrow import compute

from captionry.data.columns import iterate_blocks
from captionry.data.digests import compute_digest
from captionry.data.example import SPLITS
from captionry.data.table import ExampleTable
from captionry.storage.cache_keys import KEY_LENGTH
from captionry.storage.paths import Location, map_concurrently


class Links(NamedTuple):
    """Pairs of an example index and a label. Examples that have a label in common are linked."""

    indices: np.ndarray  # [pairs]
    labels: np.ndarray  # [pairs], each less than the number of pairs


def link_by_group(examples: ExampleTable) -> Links:
    groups = examples.column("groups")
    labels = groups.flatten().dictionary_encode().indices
    return Links(compute.list_parent_indices(groups).to_numpy(), labels.to_numpy())


class DuplicateFinder:
    """Finds identical files. Only files of equal size are compared, and only those without a `digest` are read."""

    def __init__(self, examples: ExampleTable, root: Location) -> None:
        self._examples = examples
        self._root = root
        self._sizes = examples.column("size").to_numpy()
        _, size_indices, size_counts = np.unique(self._sizes, return_inverse=True, return_counts=True)
        self._is_pending = (size_counts[size_indices] > 1) & (self._sizes != 0)
        self._digests = np.zeros(len(examples), f"S{KEY_LENGTH}")

    def hash_candidates(self, mask: np.ndarray) -> bool:
        """Hash the files that have the size of an image in `mask`. Return False if all were hashed before."""
        indices = np.flatnonzero(self._is_pending & np.isin(self._sizes, self._sizes[mask]))
        if not len(indices):
            return False
        self._is_pending[indices] = False
        self._digests[indices] = np.fromiter(self._examples[indices].iterate_column("digest"), self._digests.dtype)
        indices = indices[self._digests[indices] == b""]
        indices = indices[self._examples[indices].argsort_by("path")]
        for block in map(np.array, iterate_blocks(indices)):
            images = map(self._root.with_path, self._examples[block].iterate_column("path"))
            self._digests[block] = map_concurrently(self._root, compute_digest, images)
        return True

    def get_links(self) -> Links:
        """Return the links between the identical files among those hashed so far."""
        indices = np.flatnonzero(self._digests != b"")
        _, labels = np.unique(self._digests[indices], return_inverse=True)
        return Links(indices, labels)


def find_connected_components(example_count: int, *all_links: Links) -> np.ndarray:
    """Return, for each example, the lowest index in its connected component."""
    roots = np.arange(example_count)
    while True:
        previous_roots = roots.copy()
        for indices, labels in all_links:
            label_roots = np.full(len(labels), example_count)
            np.minimum.at(label_roots, labels, roots[indices])
            np.minimum.at(roots, roots[indices], label_roots[labels])
            np.minimum.at(roots, indices, label_roots[labels])
        roots = roots[roots]
        if np.array_equal(roots, previous_roots):
            return roots


def find_cross_split_links(examples: ExampleTable, root: Location) -> list[dict[str, Any]]:
    """Return each component that spans several splits, with its link type (`why`) and its `images` by split."""
    split_codes = examples.encode_column("split", SPLITS)
    duplicate_finder = DuplicateFinder(examples, root)
    duplicate_finder.hash_candidates(split_codes != SPLITS.index("train"))
    links_by_type = {"identical": duplicate_finder.get_links(), "group": link_by_group(examples)}
    results = []
    for link_type, links in links_by_type.items():
        components = find_connected_components(len(examples), links)
        leaking_components = components[split_codes != split_codes[components]]
        indices = np.flatnonzero(np.isin(components, leaking_components))
        images_by_component: dict[int, dict[str, list[str]]] = {}
        for component, example in zip(components[indices].tolist(), examples[indices], strict=True):
            images_by_split = images_by_component.setdefault(component, {})
            images_by_split.setdefault(str(example.split), []).append(example.image)
        results += [{"why": link_type, "images": images} for images in images_by_component.values()]
    return results
