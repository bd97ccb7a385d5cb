"""Reading of caption files into an `ExampleTable`. `registry` lists the readers, and `detection` selects one."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from captionry.config.sections import DataSettings
from captionry.data.example import Example
from captionry.data.image_lookup import Listing
from captionry.data.readers import detection, sidecars
from captionry.data.readers.caption_file import CaptionFile
from captionry.data.readers.registry import READERS, SIDECARS_LAYOUT
from captionry.data.table import ExampleTable
from captionry.images.file_names import is_image_name
from captionry.storage.paths import Location
from captionry.utils.errors import CaptionryError


class ReadResult(NamedTuple):
    layout: str
    examples: ExampleTable  # one row for each image, sorted by name
    directory: Location  # the parent of the first caption file
    notes: list[str]


def read_table(source: Location, listing: Listing | None, settings: DataSettings, store: Location | None) -> ReadResult:
    """Read the caption file or directory `source`. `listing` lists that directory, and is None for a file."""
    notes: list[str] = []
    if listing:
        names = sorted(name for name in listing if name.lower().endswith(detection.CAPTION_FILE_SUFFIXES))
        embedded_names: dict[tuple[str, str | None, str], str] = {}
        candidates = [CaptionFile(source / name, name, settings, store, notes, embedded_names) for name in names]
        layout, files = detection.select_caption_files(candidates, listing, settings, notes)
    else:
        files = [CaptionFile(source, source.name, settings, store, notes)]
        layout = detection.detect_file_layout(files[0])
    if layout == SIDECARS_LAYOUT:
        rows = sidecars.read_examples(files, filter(is_image_name, listing or ()))
    else:
        detection.check_split_conflicts(files, layout)
        rows = (example for file in files for example in READERS[layout].module.read_examples(file))
    examples = ExampleTable.from_rows(_merge_adjacent_rows(rows)).merge_by_image()
    _require_distinct_prompts(files, examples)
    return ReadResult(layout, examples, files[0].location.parent, list(dict.fromkeys(notes)))


def _require_distinct_prompts(files: list[CaptionFile], examples: ExampleTable) -> None:
    """Reject a constant `prompt` column, which is an instruction. In text-to-image data, prompts are captions."""
    file = next((file for file in files if file.inferred_prompt_column), None)
    if file is None or len(examples) < 2:
        return
    prompts = examples.column("captions").flatten().unique()
    if len(prompts) == 1:
        raise CaptionryError(
            f"{file}: the column '{file.inferred_prompt_column}' is {prompts[0].as_py()[:80]!r} for all "
            f"{len(examples):,} images. Specify the caption column with --caption-column."
        )


def _merge_adjacent_rows(rows: Iterable[Example]) -> Iterator[Example]:
    """Merge consecutive rows that differ only in `captions` (field 2), which is cheaper than `merge_by_image`."""
    previous = None
    for row in rows:
        if previous and row[:2] == previous[:2] and row[3:] == previous[3:]:
            previous.captions.extend(row.captions)
            continue
        if previous:
            yield previous
        previous = row
    if previous:
        yield previous
