"""Detection of a dataset's layout, and selection of the caption files to read."""

import posixpath
import re
from collections import defaultdict

from captionry.config.sections import DataSettings
from captionry.data.image_lookup import Listing
from captionry.data.readers import sidecars
from captionry.data.readers.caption_file import CaptionFile
from captionry.data.readers.registry import READERS, SIDECARS_LAYOUT, SUPPORTED_LAYOUTS_MESSAGE
from captionry.images.file_names import is_image_name, remove_image_suffix
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import format_count, format_truncated_list

CAPTION_FILE_SUFFIXES = (
    *(suffix for reader in READERS.values() for suffix in reader.module.SUFFIXES),
    *sidecars.SUFFIXES,
)

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_SHARD_NUMBER = re.compile(r"\d+-of-\d+|(?<!\d)0\d{2,}")
_PARQUET_SHARD_ID = re.compile(r"[\da-f-]*\d[\da-f-]*")  # shard numbers, hashes and UUIDs


def detect_file_layout(file: CaptionFile) -> str:
    """Return the layout of a file that the user specified directly."""
    if not file.location.is_file():
        raise CaptionryError(f"There is no file or directory {file}. Check the path.")
    if not file.head:
        raise CaptionryError(f"{file} is empty. Copy or export it again.")
    if file.settings.format == SIDECARS_LAYOUT:
        raise CaptionryError(f"--format {SIDECARS_LAYOUT} requires a directory; got the file {file}.")
    if file.has_suffix(".xlsx", ".xls", ".ods", ".numbers"):
        raise CaptionryError(f"{file} is a spreadsheet workbook. Save it as 'CSV UTF-8'.")
    if file.has_suffix(".gz", ".tgz", ".zip", ".zst", ".bz2", ".xz"):
        raise CaptionryError(f"{file} is compressed. Decompress it first.")
    layout = file.settings.format or _match_layout(file) or _get_fallback_layout(file)
    if not layout:
        raise CaptionryError(
            f"Cannot detect the layout of {file}. {SUPPORTED_LAYOUTS_MESSAGE} Specify the layout with --format."
        )
    return layout


def select_caption_files(
    files: list[CaptionFile], listing: Listing, settings: DataSettings, notes: list[str]
) -> tuple[str, list[CaptionFile]]:
    """Return the layout of a directory and the subset of `files` to read. Ignored files are reported in `notes`."""
    image_stems = {sidecars.get_image_stem(file.name) for file in files}
    image_stems.intersection_update(remove_image_suffix(name) for name in listing if is_image_name(name))
    text_files = [file for file in files if file.has_suffix(*sidecars.SUFFIXES)]
    sidecar_count = sum(sidecars.get_image_stem(file.name) in image_stems for file in text_files)
    standalone_files = [
        file
        for file in files
        if sidecars.get_image_stem(file.name) not in image_stems or not file.has_suffix(".txt", ".json")
    ]
    files_by_layout = _group_by_layout(standalone_files)
    # If no file matches a reader, these are read anyway, because the reader's error is the most specific.
    fallback_files = [
        file
        for file in standalone_files
        if file.has_suffix(*_TABLE_SUFFIXES) or "caption" in file.location.name.lower()
    ]

    layout = settings.format or _select_layout(files_by_layout)
    if not layout and sidecar_count:
        layout = SIDECARS_LAYOUT
    if not layout:
        layout = next(filter(None, map(_get_fallback_layout, fallback_files)), "")

    selected_files = []
    if layout == SIDECARS_LAYOUT:
        selected_files = text_files
    elif layout in files_by_layout:
        selected_files = files_by_layout[layout]
    elif layout:
        selected_files = [file for file in fallback_files if file.has_suffix(*READERS[layout].module.SUFFIXES)]
    if not selected_files:
        raise CaptionryError(
            f"Found no caption file in {listing.root}. {SUPPORTED_LAYOUTS_MESSAGE} "
            "If the caption file has one of these layouts, pass its path."
        )

    candidate_names = set()
    if layout == "webdataset":
        # Tars that match no reader are included, so that a corrupted shard raises an error.
        selected_files = [file for file in standalone_files if file.has_suffix(".tar")]
    else:
        candidate_names = {file.name for layout_files in files_by_layout.values() for file in layout_files}
        candidate_names |= {file.name for file in standalone_files if file.has_suffix(*_TABLE_SUFFIXES, ".tar")}
    selected_names = [file.name for file in selected_files]
    ignored = sorted(candidate_names.difference(selected_names))
    if sidecar_count and layout != SIDECARS_LAYOUT:
        ignored.append(format_count(sidecar_count, "sidecar file"))
    if ignored:
        notes.append(f"Read {format_truncated_list(selected_names, 3)}; ignored {format_truncated_list(ignored, 3)}.")
    return layout, selected_files


def check_split_conflicts(files: list[CaptionFile], layout: str) -> None:
    """Reject files of one split that are not shards of one table, and a mix of files with and without a split.

    Such files are usually alternative versions. COCO 2014 and 2017 even assign the same images to different splits.
    """
    first_files: dict[str | None, CaptionFile] = {}
    for file in files:
        first_file = first_files.setdefault(file.split, file)
        if first_file is not file and _get_shard_pattern(first_file, layout) != _get_shard_pattern(file, layout):
            conflict = "contain the same split" if file.split else "both contain captions without a split"
            raise CaptionryError(f"{first_file} and {file} {conflict}. Pass the path of one, or remove the other.")
    if None in first_files and len(first_files) > 1:
        split_file = next(file for split, file in first_files.items() if split)
        raise CaptionryError(
            f"{split_file} contains the {split_file.split} split, but {first_files[None]} has no split. "
            "Pass the path of one, or remove the other."
        )


def _match_layout(file: CaptionFile) -> str | None:
    for layout, reader in READERS.items():
        if file.has_suffix(*reader.module.SUFFIXES) and reader.module.matches_file(file):
            return layout
    return None


def _get_fallback_layout(file: CaptionFile) -> str | None:
    suffix = posixpath.splitext(file.name)[1].lower()
    return next((layout for layout, reader in READERS.items() if suffix in reader.fallback_suffixes), None)


def _group_by_layout(files: list[CaptionFile]) -> dict[str, list[CaptionFile]]:
    files_by_layout = defaultdict(list)
    for file in files:
        layout = _match_layout(file)
        if layout and ".lemma." not in file.name.lower():  # Flickr8k includes a lemmatized copy of its captions
            files_by_layout[layout].append(file)
    return files_by_layout


def _select_layout(files_by_layout: dict[str, list[CaptionFile]]) -> str | None:
    """Return the layout with the highest priority. A tie is an error."""
    if not files_by_layout:
        return None
    max_priority = max(READERS[layout].priority for layout in files_by_layout)
    layouts = [layout for layout in files_by_layout if READERS[layout].priority == max_priority]
    if len(layouts) > 1:
        candidates = " and ".join(f"{files_by_layout[layout][0]} ({layout})" for layout in layouts)
        raise CaptionryError(f"Found {candidates}. Pass the path of one, or select a layout with --format.")
    return layouts[0]


def _get_shard_pattern(file: CaptionFile, layout: str) -> str:
    """Return a string that is equal for all shards of one table."""
    if layout == "webdataset" or file.location.name.lower().startswith("metadata."):
        return file.location.name.rpartition(".")[2].lower()
    shard_id = _PARQUET_SHARD_ID if layout == "parquet" else _SHARD_NUMBER
    return shard_id.sub("", file.name)
