"""The table of caption file readers.

A reader module defines `SUFFIXES`, `matches_file(file)` and `read_examples(file)`. To add one, list it in `READERS` and
add its name to `config.sections.Layout`. The `sidecars` layout has no entry, because it reads a whole directory.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from captionry.data.example import Example
from captionry.data.readers import coco, delimited, flickr, karpathy, parquet, records, webdataset
from captionry.data.readers.caption_file import CaptionFile

SIDECARS_LAYOUT = "sidecars"
SUPPORTED_LAYOUTS_MESSAGE = (
    "Supported layouts are COCO and Karpathy JSON, Flickr token files, CSV, TSV, JSON Lines, Parquet, WebDataset tars, "
    "and images with a .txt sidecar file each."
)


class ReaderModule(Protocol):
    @property
    def SUFFIXES(self) -> tuple[str, ...]:
        """The suffixes of the files that `matches_file` is called for."""

    def matches_file(self, file: CaptionFile) -> bool:
        """Return whether a sample of `file` has this layout."""

    def read_examples(self, file: CaptionFile) -> Iterator[Example]:
        """Yield the rows of `file`. An image may have several rows."""


class Reader(NamedTuple):
    module: ReaderModule
    # Among the layouts in one directory, the highest priority is read. Generic tables have the lowest, because they
    # often accompany tars or are the output of `captionry caption`.
    priority: int
    # A file that matches no reader is passed to the reader with its suffix here, which then reports what is invalid.
    fallback_suffixes: tuple[str, ...] = ()


# By layout name, in the order in which `matches_file` is called.
READERS: dict[str, Reader] = {
    "webdataset": Reader(webdataset, priority=2, fallback_suffixes=(".tar",)),
    "parquet": Reader(parquet, priority=0, fallback_suffixes=(".parquet",)),
    "jsonl": Reader(records, priority=0, fallback_suffixes=(".jsonl",)),
    "karpathy": Reader(karpathy, priority=1),
    "coco": Reader(coco, priority=1, fallback_suffixes=(".json",)),
    "flickr": Reader(flickr, priority=1),
    "csv": Reader(delimited, priority=0, fallback_suffixes=(".csv", ".tsv", ".txt")),
}
