"""Resolution of the image names in a caption file to files, from a single listing of the image directory."""

import contextlib
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyarrow import compute

from captionry.data.columns import TEXT, build_columns, iterate_values
from captionry.data.table import ExampleTable
from captionry.images.file_names import IMAGE_SUFFIX, is_ignored_file, is_image_name, remove_image_suffix
from captionry.storage.paths import FileStat, Location
from captionry.storage.transaction import RUN_MARKER
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import format_truncated_list

_EXTERNAL_PATH = re.compile(r"/|\.\./|\w+:/")  # an absolute path, a parent directory, a drive letter or a URI
_NOT_FOUND = -1


class Listing:
    """The files below a directory, except for ignored files and the output directories of runs.

    In the methods, `names` are the normalized image names of the examples, and `file_indices` has the index in this
    listing of each example's file, or `_NOT_FOUND`.
    """

    def __init__(self, root: Location) -> None:
        run_directories: list[str] = []
        dangling_links: list[str] = []

        def generate_rows() -> Iterator[tuple[str, int, int]]:
            for path, stat in root.list_entries():
                if stat is None:
                    dangling_links.append(path)
                elif not is_ignored_file(path):
                    yield path, stat.size, stat.modified_ns
                elif path.endswith(f"/{RUN_MARKER}"):
                    run_directories.append(path.removesuffix(RUN_MARKER))

        table = pa.table(build_columns(generate_rows(), {"path": TEXT, "size": pa.int64(), "modified_ns": pa.int64()}))
        for run_directory in run_directories:
            table = table.filter(compute.invert(compute.starts_with(table["path"], run_directory)))
        self.root = root
        self.dangling_images = sorted(
            path for path in dangling_links if is_image_name(path) and not is_ignored_file(path)
        )
        self._prefix = root.path.rstrip("/") + "/"
        self._paths = table["path"].combine_chunks()
        self._stats = np.stack([table["size"].to_numpy(), table["modified_ns"].to_numpy()], axis=1)  # [files, 2]
        self._has_images_cache: dict[str, bool] = {}

    def __iter__(self) -> Iterator[str]:
        """Iterate over the file paths, relative to `root`."""
        return iterate_values(self._paths)

    def resolve_paths(self, examples: ExampleTable) -> ExampleTable:
        """Return `examples` with `path`, `fingerprint` and `size` set for each image that has a file."""
        name_rows = ([self._normalize_path(image)] for image in examples.iterate_column("image"))
        names = build_columns(name_rows, {"name": TEXT})["name"]
        file_indices = self._match_exactly(names)
        self._match_by_suffix(examples, names, file_indices)
        external_files = self._match_external_paths(names, file_indices)
        self._check_unique_files(examples, file_indices)
        column_types = {"path": TEXT, "fingerprint": TEXT, "size": pa.int64()}

        def generate_rows() -> Iterator[tuple[str, str, int]]:
            relative_paths = iterate_values(self._paths.take(pa.array(file_indices, mask=file_indices == _NOT_FOUND)))
            input_rows = zip(*map(examples.iterate_column, column_types), strict=True)
            for index, (relative_path, input_row) in enumerate(zip(relative_paths, input_rows, strict=True)):
                is_resolved = input_row[0] != ""
                if is_resolved or not (relative_path or index in external_files):
                    yield input_row
                    continue
                if index in external_files:
                    path, stat = external_files[index]
                else:
                    path = self._prefix + relative_path
                    stat = FileStat(*self._stats[file_indices[index]].tolist())
                yield path, self.root.with_path(path).compute_fingerprint(stat), stat.size

        return examples.with_columns(**build_columns(generate_rows(), column_types))

    def _normalize_path(self, image: str) -> str:
        path = image.removeprefix(self.root.scheme or "file://").replace("\\", "/")
        return posixpath.normpath(path).removeprefix(self._prefix)

    def _match_exactly(self, names: pa.Array) -> np.ndarray:
        return compute.index_in(names, self._paths).fill_null(_NOT_FOUND).to_numpy().copy()

    def _match_by_suffix(self, examples: ExampleTable, names: pa.Array, file_indices: np.ndarray) -> None:
        """Update `file_indices` for names that match the end of a path, ignoring case and Unicode normalization.

        A name may omit the file extension. Names with the same depth and use of an extension are matched in one pass.
        """
        unmatched = np.flatnonzero(file_indices == _NOT_FOUND)
        name_forms = np.fromiter(
            ((name.count("/"), is_image_name(name)) for name in iterate_values(names, unmatched)), (np.int32, 2)
        )
        depths, has_extensions = name_forms.T
        for depth in np.unique(depths).tolist():
            for has_extension in (False, True):
                indices = unmatched[(depths == depth) & (has_extensions == has_extension)]
                if not len(indices):
                    continue
                suffixes: Iterable[str] = ("/".join((self._prefix + path).split("/")[-depth - 1 :]) for path in self)
                if not has_extension:
                    suffixes = map(remove_image_suffix, suffixes)
                matches = _match_by_hash(map(_fold_path, iterate_values(names, indices)), map(_fold_path, suffixes))
                directories = examples[indices].iterate_column("directory")
                for index, name, directory, candidates in zip(
                    indices.tolist(), iterate_values(names, indices), directories, matches, strict=True
                ):
                    file_indices[index] = self._select_file(name, "" if depth else directory.lower(), candidates)

    def _select_file(self, name: str, directory: str, candidates: np.ndarray) -> int:
        """Return the file index among `candidates` for `name`, or `_NOT_FOUND`. An ambiguous name is an error."""
        matches = {"/" + self._paths[index].as_py(): index for index in candidates.tolist()}
        if directory and self._has_images(directory):  # a file of that name in another directory is another image
            matches = {path: index for path, index in matches.items() if f"/{directory}/" in path.lower()}
        if len(matches) > 1:
            exact_matches = {path: index for path, index in matches.items() if path.endswith(f"/{name}")}
            matches = exact_matches or matches
        if len(matches) > 1:
            paths = format_truncated_list(sorted(path[1:] for path in matches))
            raise CaptionryError(
                f"Several files in {self.root} match {name}: {paths}. Specify the image directory with --images."
            )
        return next(iter(matches.values()), _NOT_FOUND)

    def _has_images(self, directory: str) -> bool:
        if directory not in self._has_images_cache:
            pattern = rf"(?i)(^|/)\Q{directory}\E/.*{IMAGE_SUFFIX}$"
            self._has_images_cache[directory] = compute.match_substring_regex(self._paths, pattern).true_count > 0
        return self._has_images_cache[directory]

    def _match_external_paths(self, names: pa.Array, file_indices: np.ndarray) -> dict[int, tuple[str, FileStat]]:
        """Return the path and stat of each existing file outside `root`, by example index.

        An external path that does not exist may come from another machine. If it ends in the whole relative path of
        a listed file, `file_indices` is updated.
        """
        external_files = {}
        missing_names = {}
        unmatched = np.flatnonzero(file_indices == _NOT_FOUND)
        for index, name in zip(unmatched.tolist(), iterate_values(names, unmatched), strict=True):
            if not _EXTERNAL_PATH.match(name):
                continue
            path = posixpath.normpath(posixpath.join(self._prefix, name))
            stat = None
            if name.startswith(".") or not self.root.scheme:
                with contextlib.suppress(OSError, pa.ArrowException):
                    stat = self.root.with_path(path).get_stat()
            if stat:
                external_files[index] = (path, stat)
            else:
                missing_names[index] = name
        while True:
            # Each iteration removes one leading directory from the names that are still unmatched.
            missing_names = {
                index: name.partition("/")[2]
                for index, name in missing_names.items()
                if file_indices[index] == _NOT_FOUND and "/" in name
            }
            if not missing_names:
                return external_files
            file_indices[list(missing_names)] = self._match_exactly(pa.array(missing_names.values(), TEXT))

    def _check_unique_files(self, examples: ExampleTable, file_indices: np.ndarray) -> None:
        """Raise `CaptionryError` if two examples resolve to the same file."""
        shared_files = np.flatnonzero(np.bincount(file_indices[file_indices != _NOT_FOUND]) > 1)
        if not len(shared_files):
            return
        file_index = shared_files[0]
        duplicates = examples[file_indices == file_index][:2]
        first, second = (f"{example.image_id} ({example.split or 'no split'})" for example in duplicates)
        raise CaptionryError(
            f"{self._prefix}{self._paths[file_index]} is listed twice: as {first} and as {second}. "
            "Each image must have one name and one split."
        )


def _fold_path(path: str) -> str:
    """Fold the case and the Unicode normalization form of `path`."""
    return path.lower() if path.isascii() else unicodedata.normalize("NFC", path.casefold())


def _match_by_hash(queries: Iterable[str], keys: Iterable[str]) -> Iterator[np.ndarray]:
    """Return, for each query, the indices of the keys with the same 64-bit hash. A dict would retain every string."""
    query_hashes = np.fromiter(map(hash, queries), np.int64)
    key_hashes = np.fromiter(map(hash, keys), np.int64)
    order = key_hashes.argsort()
    sorted_hashes = key_hashes[order]
    starts = sorted_hashes.searchsorted(query_hashes, "left")
    stops = sorted_hashes.searchsorted(query_hashes, "right")
    return (order[start:stop] for start, stop in zip(starts, stops, strict=True))
