"""Content digests of images, cached in the store so that an unchanged file is read only once."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from captionry.data.columns import TEXT, build_columns, iterate_blocks, iterate_values
from captionry.data.example import Example
from captionry.images import archives, read_ahead, read_bytes
from captionry.storage.cache_keys import KEY_LENGTH, compute_cache_key
from captionry.storage.paths import MAX_CONCURRENT_REQUESTS, Location, map_concurrently
from captionry.storage.result_cache import ResultCache
from captionry.utils.errors import CaptionryError, ImageError

OpenPath = Callable[[str], Location]

_MAX_LOCAL_THREADS = 8
_PREFETCH_COUNT = 8


def compute_digest(image: Location) -> str:
    """Return the truncated SHA-256 of the image's bytes, or "" if the image is empty or unreadable."""
    try:
        return _hash_content(read_bytes(image))
    except ImageError:
        return ""


def _compute_digests(images: list[Location]) -> list[str]:
    is_remote = any(image.scheme for image in images)
    thread_count = MAX_CONCURRENT_REQUESTS if is_remote else min(os.cpu_count() or 1, _MAX_LOCAL_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(compute_digest, images))


def compute_version_keys(paths: pa.Array, open_path: OpenPath) -> pa.Array:
    """Return a key for each image that changes whenever its file, or the file that contains it, is written."""

    def generate_rows() -> Iterator[tuple[str]]:
        for block in iterate_blocks(iterate_values(paths)):
            file_paths = [archives.get_file_path(path) for path in block]
            files = {path: open_path(path) for path in file_paths}
            any_remote_file = max(files.values(), key=lambda file: file.scheme)
            versions = dict(
                zip(files, map_concurrently(any_remote_file, Location.get_version, files.values()), strict=True)
            )
            for path, file_path in zip(block, file_paths, strict=True):
                yield (compute_cache_key(path, versions[file_path]),)

    return build_columns(generate_rows(), {"key": TEXT})["key"]


def load_digests(paths: pa.Array, version_keys: pa.Array, open_path: OpenPath, cache: ResultCache) -> pa.Array:
    """Return each image's digest from `cache`. Missing digests are computed, and cached after each block."""

    def generate_rows() -> Iterator[tuple[str]]:
        cached_digests = cache.find(version_keys)
        for block in iterate_blocks(
            zip(iterate_values(paths), iterate_values(version_keys), iterate_values(cached_digests), strict=True)
        ):
            images = {key: open_path(path) for path, key, digest in block if digest is None}
            computed = dict(zip(images, _compute_digests(list(images.values())), strict=True))
            cache.write({key: digest for key, digest in computed.items() if digest})
            for _, key, digest in block:
                yield (digest or computed[key],)

    return build_columns(generate_rows(), {"digest": TEXT})["digest"]


def read_verified(examples: Iterable[Example], open_path: OpenPath) -> Iterator[bytes | Location]:
    """Yield each image's bytes, checked against its `digest` so that no result is stored under other content's key.

    An image that has no digest or cannot be read is yielded as its location, which leaves the error to the decoder.
    """

    def read_image(example: Example) -> bytes | Location:
        image = open_path(example.path)
        if not example.digest:
            return image
        try:
            content = read_bytes(image)
        except ImageError:
            return image
        if _hash_content(content) != example.digest:
            raise CaptionryError(f"{image} changed while the command was running. Repeat the command to resume.")
        return content

    for _, sources in read_ahead(read_image, examples, _PREFETCH_COUNT, _PREFETCH_COUNT):
        yield from sources


def _hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:KEY_LENGTH]
