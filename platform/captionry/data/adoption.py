"""Reusing results that the first release stored under stat fingerprints, the hashes of path, size and mtime.

Stage keys hash the fingerprints of their images, so a stat fingerprint that has results stays the fingerprint of that
content. It is adopted for one digest only. The store's registry records these decisions permanently:

    "stat/" + stat fingerprint  ->  the digest that adopted it, or `_STALE`
    digest                      ->  the fingerprint of that content
    digest + "/" + image name   ->  the fingerprint of a duplicate that adopted its stat fingerprint
"""

import contextlib
import itertools
import os

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from captionry.data.columns import TEXT
from captionry.data.digests import OpenPath
from captionry.data.table import ExampleTable
from captionry.images import archives
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.paths import Location, map_concurrently
from captionry.storage.result_cache import REGISTRY_KEY, ResultCache

_STALE = "stale"
_NOT_WRITTEN = np.iinfo(np.int64).max
_FILES_PER_LOOKUP = 2000
_REMOTE_MTIME_RESOLUTION_NS = 10**9


def assign_fingerprints(examples: ExampleTable, store: Location, root: str, open_path: OpenPath) -> pa.Array:
    """Return and record the fingerprint of each example. All must have a `digest` and a `stat_fingerprint`."""
    registry = _open_registry(store)
    digests = examples.column("digest")
    stat_fingerprints = examples.column("stat_fingerprint")

    owner_keys = _get_owner_keys(examples)
    owners = registry.find(owner_keys)
    write_times = _find_write_times(store, stat_fingerprints)
    is_undecided = _to_mask(owners.is_null()) & (write_times != _NOT_WRITTEN)
    if is_undecided.any():
        candidates = examples[is_undecided]
        is_stale = _detect_replaced(candidates, write_times[is_undecided], store, root, open_path)
        new_owners = compute.if_else(is_stale, pa.scalar(_STALE, TEXT), candidates.column("digest"))
        registry.write_columns(owner_keys.filter(is_undecided), new_owners)
        owners = compute.replace_with_mask(owners, pa.array(is_undecided), new_owners)
    is_adopted = compute.equal(owners, digests).fill_null(False)

    # The first file with a digest decides the fingerprint of every later copy.
    recorded = registry.find(digests)
    first_rows = compute.index_in(digests, digests)
    proposed = compute.if_else(is_adopted, stat_fingerprints, digests).take(first_rows)
    by_digest = compute.coalesce(recorded, proposed)
    registry.write_columns(digests.filter(recorded.is_null()), by_digest.filter(recorded.is_null()))

    name_keys = _join_path(digests, examples.column("image"))
    by_name = registry.find(name_keys)
    is_duplicate = compute.and_(is_adopted, compute.not_equal(stat_fingerprints, by_digest))
    is_new_duplicate = compute.and_(compute.and_(is_duplicate, by_name.is_null()), recorded.is_null())
    registry.write_columns(name_keys.filter(is_new_duplicate), stat_fingerprints.filter(is_new_duplicate))
    return compute.if_else(is_adopted, stat_fingerprints, compute.coalesce(by_name, by_digest))


def has_replaced_images(examples: ExampleTable, store: Location) -> bool:
    """Return whether `store` knows that any example's stat fingerprint once belonged to other content."""
    owners = _open_registry(store).find(_get_owner_keys(examples))
    return compute.not_equal(owners, examples.column("digest")).true_count > 0


def _open_registry(store: Location) -> ResultCache:
    return ResultCache(store, "readings", REGISTRY_KEY)


def _get_owner_keys(examples: ExampleTable) -> pa.Array:
    return _join_path(pa.scalar("stat", TEXT), examples.column("stat_fingerprint"))


def _join_path(first: pa.Array | pa.Scalar, second: pa.Array) -> pa.Array:
    return compute.binary_join_element_wise(first, second, pa.scalar("/", TEXT))


def _to_mask(values: pa.Array) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False)


def _find_write_times(store: Location, fingerprints: pa.Array) -> np.ndarray:
    """Return the mtime in ns of the oldest feature or caption file that has each fingerprint, or `_NOT_WRITTEN`."""
    files = [
        (stat.modified_ns, store / directory_name / name)
        for directory_name in ("features", "captions")
        for name, stat in (store / directory_name).walk()
        if name.endswith(".parquet")
    ]
    files.sort(key=lambda file: file[0])
    write_times = np.full(len(fingerprints), _NOT_WRITTEN)
    for block in itertools.batched(files, _FILES_PER_LOOKUP):
        columns = map_concurrently(store, _read_fingerprints, [location for _, location in block])
        row_times = np.repeat([modified_ns for modified_ns, _ in block], [len(column) for column in columns])
        rows = compute.index_in(fingerprints, pa.chunked_array(columns, TEXT)).fill_null(-1).to_numpy()
        write_times = np.minimum(write_times, np.append(row_times, _NOT_WRITTEN)[rows])
    return write_times


def _read_fingerprints(location: Location) -> pa.Array:
    # A corrupted file is reported by the command that needs its contents, which this one may not.
    with contextlib.suppress(pa.ArrowInvalid, KeyError, FileNotFoundError), location.open() as file:
        table = parquet.ParquetFile(file).read(["fingerprint"], use_threads=False)
        return table["fingerprint"].combine_chunks().cast(TEXT)
    return pa.array([], TEXT)


def _detect_replaced(
    examples: ExampleTable, write_times: np.ndarray, store: Location, root: str, open_path: OpenPath
) -> pa.Array:
    """Return whether each image was replaced, at equal size and mtime, after its results were stored.

    The first release recorded the digests of some images while generating splits, and those are conclusive. For the
    others the evidence is a ctime later than `write_times`. If every ctime is later and the sizes, which all still
    match, vary between images, the dataset was restored or its owner or mode was changed.
    """
    if store.scheme:
        write_times = write_times + _REMOTE_MTIME_RESOLUTION_NS
    stats = np.fromiter(
        (_get_ctime_and_size(open_path(path)) for path in examples.iterate_column("path")), (np.int64, 2)
    )
    change_times, sizes = stats.T
    is_changed = change_times > write_times
    _, size_counts = np.unique(sizes[sizes > 0], return_counts=True)
    has_fixed_size = size_counts.max(initial=0) > max(1, len(examples) / 2)
    if is_changed.all() and not has_fixed_size:
        is_changed[:] = False
    split_digests = ResultCache(store, "readings", compute_cache_key("digests", root))
    earlier_digests = split_digests.find(examples.column("stat_fingerprint"))
    return compute.coalesce(compute.not_equal(earlier_digests, examples.column("digest")), pa.array(is_changed))


def _get_ctime_and_size(image: Location) -> tuple[int, int]:
    """Return the ctime and size. Both are 0 on an object store, which sets the mtime; the size is 0 in an archive."""
    if image.scheme:
        return 0, 0
    file_path = archives.get_file_path(image.path)
    stat = os.stat(file_path)
    return stat.st_ctime_ns, stat.st_size if file_path == image.path else 0
