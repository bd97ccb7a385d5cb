"""Identifying images by content.

An example's `fingerprint` is the key of its features and captions in the store. It equals the example's `digest`,
unless the store has results for that content under a stat fingerprint (see `adoption`).
"""

import numpy as np
import pyarrow as pa
from pyarrow import compute

from captionry.data.adoption import assign_fingerprints
from captionry.data.digests import OpenPath, compute_version_keys, load_digests
from captionry.data.originals import find_originals
from captionry.data.table import ExampleTable
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.paths import Location
from captionry.storage.result_cache import ResultCache


def identify_images(
    examples: ExampleTable, store: Location, root: str, open_path: OpenPath, is_original: bool = False
) -> ExampleTable:
    """Return `examples` with the `digest` and `fingerprint` of each image that has a file.

    The incoming `fingerprint` is the stat fingerprint, which moves to `stat_fingerprint`. `root` is the directory of
    the images, and selects the caches in `store`. An unreadable image gets no digest.

    Unless `is_original`, the dataset that `root` was copied from is identified first, so that both share results.
    """
    examples = examples.with_columns(stat_fingerprint=examples.column("fingerprint"))
    indices = examples.argsort_by("path")  # archive members are fastest to read in file order
    indices = indices[~examples.is_in("fingerprint", [""])[indices]]
    if not len(indices):
        return examples
    existing_examples = examples[indices]

    paths = existing_examples.column("path")
    version_keys = compute_version_keys(paths, open_path)
    digest_cache = ResultCache(store, "readings", compute_cache_key("digests by version", root))
    digests = load_digests(paths, version_keys, open_path, digest_cache)

    fingerprint_cache = ResultCache(store, "readings", compute_cache_key("fingerprints by version", root))
    fingerprints = fingerprint_cache.find(version_keys)
    is_new = compute.and_(fingerprints.is_null(), compute.not_equal(digests, ""))
    if is_new.true_count:
        new_examples = existing_examples[is_new.to_numpy(zero_copy_only=False)].with_columns(
            digest=digests.filter(is_new)
        )
        original_dataset = None if is_original else find_originals(new_examples, store, root, open_path)
        if original_dataset:
            originals, original_root = original_dataset
            identify_images(
                originals, store, original_root, Location.from_uri(original_root).with_path, is_original=True
            )
        assigned = assign_fingerprints(new_examples, store, root, open_path)
        fingerprint_cache.write_columns(version_keys.filter(is_new), assigned)
        fingerprints = compute.replace_with_mask(fingerprints, is_new, assigned)
    fingerprints = compute.coalesce(fingerprints, version_keys)

    rows = np.full(len(examples), -1)
    rows[indices] = np.arange(len(indices))
    source_rows = pa.array(rows, mask=rows < 0)
    return examples.with_columns(
        digest=digests.take(source_rows).fill_null(""),
        fingerprint=fingerprints.take(source_rows).fill_null(""),
    )
