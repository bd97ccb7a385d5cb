"""Finding the dataset that a directory is a copy of, among those that the first release extracted features from."""

import contextlib

import pyarrow as pa
from pyarrow import compute, fs, parquet

from captionry.data.columns import TEXT, build_columns
from captionry.data.digests import OpenPath
from captionry.data.table import ExampleTable
from captionry.images import archives
from captionry.storage.paths import Location, map_concurrently

_PROBE_COUNT = 4  # more than one, since an unusable image has no features


def find_originals(
    examples: ExampleTable, store: Location, root: str, open_path: OpenPath
) -> tuple[ExampleTable, str] | None:
    """Return `examples` relocated to another local directory whose files have features in `store`, and that directory.

    The match is by relative path only. The caller compares content.
    """
    prefix = open_path(root).path.rstrip("/") + "/"
    examples = examples[compute.starts_with(examples.column("path"), prefix).to_numpy(zero_copy_only=False)]
    if not examples:
        return None
    probes = examples[:: max(1, len(examples) // _PROBE_COUNT)]
    suffixes = ["/" + path.removeprefix(prefix) for path in probes.iterate_column("path")]

    def find_roots(shard: Location) -> set[str]:
        roots = set()
        with contextlib.suppress(pa.ArrowInvalid, KeyError, FileNotFoundError), shard.open() as file:
            table = parquet.ParquetFile(file).read(["fingerprint", "path"], use_threads=False)
            for suffix in suffixes:
                for row in table.filter(compute.ends_with(table["path"], suffix)).to_pylist():
                    if row["fingerprint"] == _compute_stat_fingerprint(row["path"]):
                        roots.add(row["path"].removesuffix(suffix))
        return roots

    shards = [store / "features" / name for name, _ in (store / "features").walk() if name.endswith(".parquet")]
    roots = set().union(*map_concurrently(store, find_roots, shards)) - {prefix.rstrip("/")}
    if not roots:
        return None
    original_root = min(roots)
    paths = (f"{original_root}/{path.removeprefix(prefix)}" for path in examples.iterate_column("path"))
    rows = ((path, _compute_stat_fingerprint(path)) for path in paths)
    return examples.with_columns(**build_columns(rows, {"path": TEXT, "fingerprint": TEXT})), original_root


def _compute_stat_fingerprint(path: str) -> str:
    """Return "" unless `path` is an accessible local image."""
    image = Location(fs.LocalFileSystem(), path)
    with contextlib.suppress(OSError, pa.ArrowInvalid):
        stat = archives.get_container_file(image).get_stat() if path.startswith("/") else None
        if stat:
            return image.compute_fingerprint(stat)
    return ""
