"""Paths on any `pyarrow.fs` file system, with atomic writes."""

from __future__ import annotations

import contextlib
import io
import json
import os
import posixpath
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import platformdirs
import pyarrow as pa
from pyarrow import fs

from captionry.storage import s3
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.local_files import walk_directory
from captionry.storage.text_decoding import decode_text
from captionry.storage.uris import parse_uri, refuse_credentials, resolve_local_path
from captionry.utils.errors import CaptionryError, StorageError, WriteError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"  # the suffix of a temporary file, which a killed writer leaves behind
MAX_CONCURRENT_REQUESTS = 32  # concurrent requests to an object store


class FileStat(NamedTuple):
    size: int
    modified_ns: int


@dataclass(frozen=True)
class Location:
    """A path on a file system. `scheme` is a prefix such as `s3://`, and is empty for a local path."""

    filesystem: fs.FileSystem
    path: str
    scheme: str = ""

    @classmethod
    def from_uri(cls, uri: PathLike | Location) -> Location:
        """Return the location of a local path or a URI. This does not access the file."""
        if isinstance(uri, Location):
            return uri
        text = os.fspath(uri)
        if "://" not in text:
            return cls(fs.LocalFileSystem(), resolve_local_path(text))
        refuse_credentials(text)
        return cls(*parse_uri(text))

    def __truediv__(self, name: str) -> Location:
        return self.with_path(posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.scheme + self.path

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return self.with_path(posixpath.dirname(self.path))

    def with_path(self, path: str) -> Location:
        """Return the location of `path` on the same file system."""
        return Location(self.filesystem, path, self.scheme)

    def is_file(self) -> bool:
        return self._get_info().type == fs.FileType.File

    def is_directory(self) -> bool:
        return self._get_info().type == fs.FileType.Directory

    def get_stat(self) -> FileStat | None:
        """Return the size and the modification time, or None if this is not a file."""
        info = self._get_info()
        return FileStat(info.size, info.mtime_ns) if info.type == fs.FileType.File else None

    def compute_fingerprint(self, stat: FileStat) -> str:
        """Return the stat fingerprint. Unlike `get_version`, it can stay the same when the content changes."""
        return compute_cache_key(str(self), *stat)

    def get_version(self) -> str | None:
        """Return a value that changes whenever the file is written, or None if the file is inaccessible."""
        try:
            if not self.scheme:
                status = os.stat(self.path)
                return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
            with self.open() as file:
                etag = file.metadata().get("ETag")
            return etag.decode() if etag else str(self.get_stat())
        except (OSError, pa.ArrowInvalid):
            return None

    def list_files(self) -> dict[str, FileStat]:
        return dict(self.walk())

    def walk(self, recursive: bool = True) -> Iterator[tuple[str, FileStat]]:
        """Yield the relative path and the `FileStat` of each file in this directory."""
        return ((path, stat) for path, stat in self.list_entries(recursive) if stat)

    def list_entries(self, recursive: bool = True) -> Iterator[tuple[str, FileStat | None]]:
        """Like `walk`, but also yield each dangling symbolic link, with None as its `FileStat`."""
        if not self.scheme:
            for path, status in walk_directory(self.path or "/", recursive):
                yield path, FileStat(status.st_size, status.st_mtime_ns) if status else None
            return
        with self._translate_errors():
            infos = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive))
        prefix_length = len(self.path.rstrip("/")) + 1
        infos.reverse()
        while infos:
            info = infos.pop()  # frees each entry, because a listing may have millions
            if info.type == fs.FileType.File:
                yield info.path[prefix_length:], FileStat(info.size, info.mtime_ns)

    @contextlib.contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """Open the file for reading. A failed request inside the block raises `StorageError`."""
        with self._translate_errors(), self.filesystem.open_input_file(self.path) as file:
            yield file

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def iterate_lines(self, strict: bool = False) -> Iterator[str]:
        """Stream the lines of a text file. Invalid bytes become U+FFFD, or raise `CaptionryError` if `strict`."""
        with self.open() as file:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            try:
                yield from io.TextIOWrapper(file, encoding, errors="strict" if strict else "replace")
            except UnicodeDecodeError:
                self.read_text()  # raises a CaptionryError with the line number
                raise

    def sample(self, offset: int, byte_count: int) -> str:
        """Decode about `byte_count` bytes at `offset`. The first and last characters may be incomplete."""
        with self.open() as file:
            prefix = file.read_at(4, 0)  # may contain a byte order mark
            data = (prefix if offset >= 4 else b"") + file.read_at(byte_count, offset - offset % 4)
        return data.decode(json.detect_encoding(prefix), errors="replace")

    def read_text(self) -> str:
        return decode_text(self.read_bytes(), str(self))

    def read_json(self, **options: Any) -> Any:
        try:
            return json.loads(self.read_text(), **options)
        except json.JSONDecodeError as error:
            raise CaptionryError(f"{self}, line {error.lineno}: this is not valid JSON ({error.msg}).") from error
        except (RecursionError, ValueError) as error:
            raise CaptionryError(f"{self} cannot be read as JSON ({error}).") from error

    def write_bytes(self, data: bytes | memoryview | pa.Buffer) -> None:
        """Replace the file with all of `data`, or leave it unchanged."""
        buffer = pa.py_buffer(data)

        def write_buffer() -> None:
            with self._open_output_stream(self) if self.scheme else self.open_atomic_writer() as stream:
                stream.write(buffer)

        if self.scheme and threading.current_thread() is threading.main_thread():
            # Arrow cannot abort an upload: a KeyboardInterrupt between open and write would commit an empty object.
            # Signal handlers run only in the main thread, so another thread always completes the upload.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(write_buffer).result()
        else:
            write_buffer()

    @contextlib.contextmanager
    def open_atomic_writer(self) -> Iterator[BinaryIO]:
        """Yield a stream whose content replaces the file if the block ends without an exception."""
        temporary_file = self.parent / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        try:
            with self._open_output_stream(temporary_file) as stream:
                yield stream
                stream.close()
                self.filesystem.move(temporary_file.path, self.path)
        finally:
            with contextlib.suppress(OSError):
                temporary_file.delete()

    def write_json(self, value: Any) -> None:
        self.write_bytes(json.dumps(value, indent=1, ensure_ascii=False).encode() + b"\n")

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path)

    def delete_directory(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.delete_dir(self.path)

    def _get_info(self) -> fs.FileInfo:
        with self._translate_errors():
            return self.filesystem.get_file_info(self.path)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not s3.is_request_error(error):
                raise
            raise StorageError(
                f"The storage service failed a request for {self} ({error}). "
                "Check the service and the credentials, then repeat the command."
            ) from error

    @contextlib.contextmanager
    def _open_output_stream(self, file: Location) -> Iterator[BinaryIO]:
        try:
            if not self.scheme:
                self.filesystem.create_dir(self.parent.path)
            with self.filesystem.open_output_stream(file.path, compression=None) as stream:
                yield stream
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise WriteError(f"Cannot write {self} ({cause}). Fix the cause, then repeat the command.") from error


@contextlib.contextmanager
def suppress_invalid_input() -> Iterator[None]:
    """Suppress every `CaptionryError` except `StorageError`, which says nothing about the file being read."""
    try:
        yield
    except StorageError:
        raise
    except CaptionryError:
        pass


def map_concurrently[Item, Result](
    directory: Location, function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Apply `function` to `items` in order. Use threads if `directory` is remote, to overlap request latency."""
    if not directory.scheme:
        return list(map(function, items))
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(function, items))


def find_store(uri: PathLike | None = None) -> Location:
    """Return the location of the store: `uri`, else `CAPTIONRY_STORE`, else the user's cache directory."""
    return Location.from_uri(uri or os.environ.get("CAPTIONRY_STORE") or platformdirs.user_cache_dir("captionry"))


def open_store(uri: PathLike | None = None) -> Location:
    """Return the location of the store, after checking that it is writable."""
    store = find_store(uri)
    probe = store / f".{uuid.uuid4().hex}.probe"
    try:
        probe.write_bytes(b"")
        probe.delete()
    except (OSError, WriteError) as error:
        cause = error.__cause__ or error
        raise CaptionryError(f"Cannot write to the store {store} ({cause}). Specify another with --store.") from error
    return store
