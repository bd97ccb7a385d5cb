"""Reader for WebDataset tars, in which the members of a sample share a key: 0001.jpg with 0001.txt or 0001.json.

Images are not extracted. Each example's path addresses a byte range of its tar.
"""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import json
import posixpath
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from captionry.data.example import Example, Split
from captionry.data.readers.caption_file import JSON_DEPTH_MESSAGE, CaptionFile
from captionry.data.readers.fields import ColumnMapping
from captionry.data.readers.values import InvalidFieldError
from captionry.images import archives
from captionry.images.file_names import find_companion_images, is_ignored_file, is_image_name
from captionry.storage.paths import suppress_invalid_input
from captionry.storage.text_decoding import decode_text
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import format_truncated_list

SUFFIXES = (".tar",)

_INDEX_VERSION = 2  # version 1 could pair an image with the caption of another sample that had the same key
_TEXT_SUFFIXES = (".txt", ".caption", ".json")
_MAX_TEXT_BYTES = 2**22
_MAX_PROBED_MEMBERS = 20
_REMOTE_BUFFER_BYTES = 2**23  # without a buffer, each member header would be a separate request


class _Sample(NamedTuple):
    """An entry of the tar index. It is stored as a JSON list in this field order."""

    name: str
    captions: list[str]
    split: Split | None
    groups: tuple[str, ...]
    offset: int  # of the image bytes in the tar; 0 if the sample has no image
    size: int


def matches_file(file: CaptionFile) -> bool:
    with suppress_invalid_input(), _open_tar(file) as tar:
        names = [member.name.lower() for member in itertools.islice(_iterate_members(tar), _MAX_PROBED_MEMBERS)]
        text_keys = {_get_sample_key(name) for name in names if name.endswith(_TEXT_SUFFIXES)}
        return any(_get_sample_key(name) in text_keys for name in names if is_image_name(name))
    return False


def read_examples(file: CaptionFile) -> Iterator[Example]:
    """Yield the samples of `file`. Indexing a tar requires a full scan, so the index is cached in the store."""
    stat = file.location.get_stat()
    assert stat
    column_settings = file.settings.model_dump(include={"caption_column", "split_column", "group_column"})
    index = file.load_index(lambda: _build_index(file), _INDEX_VERSION, column_settings)
    file.notes += index["notes"]
    file.inferred_prompt_column = index["inferred_prompt_column"]
    for name, captions, split, groups, offset, size in index["samples"]:
        path = archives.build_tar_path(file.location, offset, size) if offset else ""
        fingerprint = file.location.with_path(path).compute_fingerprint(stat) if path else ""
        yield Example(name, name, captions, split, path=path, fingerprint=fingerprint, size=size, groups=tuple(groups))


def _build_index(file: CaptionFile) -> dict[str, Any]:
    file = dataclasses.replace(file, notes=[])
    samples = list(_read_samples(file))
    return {"samples": samples, "notes": file.notes, "inferred_prompt_column": file.inferred_prompt_column}


def _read_samples(file: CaptionFile) -> Iterator[_Sample]:
    members_by_key, texts_by_offset = _scan_tar(file)
    mappings: dict[tuple[str, ...], ColumnMapping] = {}
    for key, members in members_by_key.items():
        images = [member for member in members if is_image_name(member.name)]
        companions = find_companion_images([image.name for image in images])
        images = [image for image in images if image.name not in companions]
        texts = {
            member.name.lower().rpartition(".")[2]: texts_by_offset[member.offset]
            for member in members
            if member.offset in texts_by_offset
        }
        if "caption" in texts and ("txt" in texts or "json" not in texts):
            texts["txt"] = _select_text(file, texts)
        if len({posixpath.normpath(image.name) for image in images}) > 1:
            _add_note(file, "Where a sample in a tar has several images, the first was read.")
        if not images and "txt" not in texts:
            continue
        name = f"{file.name}/{posixpath.normpath(images[0].name if images else key)}"
        try:
            record = _build_record(file, key, name, texts)
            column_names = tuple(record)
            if column_names not in mappings:
                mappings[column_names] = ColumnMapping(column_names, file, image_index=0)
            example = mappings[column_names].build_example(list(record.values()), name)
        except RecursionError:
            raise file.create_error(f"{key}.json", JSON_DEPTH_MESSAGE) from None
        except (InvalidFieldError, ValueError, TypeError) as error:
            raise file.create_error(f"{key}.json" if "json" in texts else f"{key}.txt", error) from None
        offset = images[0].offset_data if images else 0
        size = images[0].size if images else 0
        yield _Sample(name, example.captions, example.split, example.groups, offset, size)


def _scan_tar(file: CaptionFile) -> tuple[dict[str, list[tarfile.TarInfo]], dict[int, bytes]]:
    """Return the members by sample key, and the contents of the text members by header offset.

    Texts are read during the scan, because seeking backward is slow on an object store.
    """
    members_by_key: dict[str, list[tarfile.TarInfo]] = {}
    texts_by_offset: dict[int, bytes] = {}
    with _open_tar(file) as tar:
        for member in _iterate_members(tar):
            members_by_key.setdefault(_get_sample_key(posixpath.normpath(member.name)), []).append(member)
            if member.name.lower().endswith(_TEXT_SUFFIXES):
                if member.size > _MAX_TEXT_BYTES:
                    cause = f"the member has {member.size:,} bytes; the limit is {_MAX_TEXT_BYTES // 2**20} MiB."
                    raise file.create_error(member.name, cause)
                texts_by_offset[member.offset] = tar.extractfile(member).read()  # type: ignore[union-attr]
        for members in members_by_key.values():
            _require_unambiguous_pairing(file, tar, members)
    return members_by_key, texts_by_offset


def _build_record(file: CaptionFile, key: str, image_name: str, texts: dict[str, bytes]) -> dict[str, Any]:
    """Return a sample as a table row whose first column is the image. `texts` has its text members by extension."""
    settings = file.settings
    record = {"image": image_name, "caption": decode_text(texts.get("txt", b""), f"{file}, {key}.txt").strip()}
    has_column_options = settings.caption_column or settings.split_column or settings.group_column
    if "json" in texts and (has_column_options or "txt" not in texts):
        metadata = json.loads(decode_text(texts["json"], f"{file}, {key}.json"))
        record = {"image": image_name} | metadata | (record if "txt" in texts else {})
    if settings.caption_column == "txt" and "txt" in texts:
        record.setdefault("txt", record["caption"])
    return record


def _select_text(file: CaptionFile, texts: dict[str, bytes]) -> bytes:
    """Return the `.caption` member, or the `.txt` member if `caption_column` is `txt`, as for sidecar files."""
    if "txt" not in texts:
        return texts["caption"]
    if file.settings.caption_column == "txt" or texts["caption"].strip() in (b"", texts["txt"].strip()):
        return texts["txt"]
    _add_note(file, "Where a sample in a tar has both, .caption was read. To read .txt, pass --caption-column txt.")
    return texts["caption"]


def _add_note(file: CaptionFile, note: str) -> None:
    if note not in file.notes:
        file.notes.append(note)


def _require_unambiguous_pairing(file: CaptionFile, tar: tarfile.TarFile, members: list[tarfile.TarInfo]) -> None:
    """Reject a key that has several image members and a repeated member whose copies differ.

    To WebDataset these are separate samples, and to `tar -x` the last copy replaces the others. With one image member,
    a repeated text member is an update, and its last copy is read.
    """
    if sum(is_image_name(member.name) for member in members) < 2:
        return
    first_members: dict[str, tarfile.TarInfo] = {}
    repeated_names = []
    is_ambiguous = False
    for member in members:
        name = posixpath.normpath(member.name)
        first_member = first_members.setdefault(name, member)
        if first_member is not member:
            repeated_names.append(name)
            is_ambiguous = is_ambiguous or _compute_digest(tar, first_member) != _compute_digest(tar, member)
    if is_ambiguous:
        names = format_truncated_list(list(dict.fromkeys(repeated_names)))
        raise CaptionryError(
            f"{file} has several members named {names}, so its images and captions cannot be paired. Write the tar "
            "again with a unique key for each sample, or extract it to keep only the last member of each name."
        )


def _compute_digest(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    return hashlib.file_digest(tar.extractfile(member), "sha256").digest()  # type: ignore[call-overload]


@contextlib.contextmanager
def _open_tar(file: CaptionFile) -> Iterator[tarfile.TarFile]:
    try:
        with file.location.open() as stream:
            source = io.BufferedReader(stream, _REMOTE_BUFFER_BYTES) if file.location.scheme else stream
            with tarfile.open(fileobj=source, mode="r:", errors="replace") as tar:
                yield tar
    except (tarfile.TarError, OSError) as error:
        raise CaptionryError(
            f"{file} is not a valid uncompressed tar file ({error}). Copy it again, or decompress it."
        ) from error


def _iterate_members(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    return (member for member in tar if member.isreg() and not is_ignored_file(posixpath.normpath(member.name)))


def _get_sample_key(name: str) -> str:
    """Return `name` up to its last dot. WebDataset uses the first dot, which would merge `v1.2.jpg` and `v1.3.jpg`."""
    return name.rpartition(".")[0]
