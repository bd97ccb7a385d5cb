"""Reader for the token files of Flickr8k, Flickr30k and their translations: `name.jpg#0`, whitespace, a caption."""

import csv
import itertools
import re
from collections.abc import Iterator

from captionry.data.example import Example
from captionry.data.readers.caption_file import CaptionFile
from captionry.images.file_names import IMAGE_SUFFIX

SUFFIXES = (".token", ".txt", ".tsv")

_ROW = re.compile(r"([^\t]+?)#(?:\w+#)?\d+(?:[\t ]+([^\t]*))?")
_FIRST_ROW = re.compile(rf'"?(?:[^\t,;|]+{IMAGE_SUFFIX}|[\w-]+)#(?:\w+#)?\d+"?[\t ]', re.IGNORECASE)
_IMAGE_REFERENCE = re.compile(rf"{IMAGE_SUFFIX}|\S#\w", re.IGNORECASE)  # leading lines without one are a preamble


def matches_file(file: CaptionFile) -> bool:
    lines = (line.strip() for line in file.get_head_lines())
    first_row = next(filter(_IMAGE_REFERENCE.search, lines), "")
    return bool(_FIRST_ROW.match(first_row)) or ".token" in file.location.name.lower()


def read_examples(file: CaptionFile) -> Iterator[Example]:
    lines = itertools.dropwhile(lambda numbered_line: not _IMAGE_REFERENCE.search(numbered_line[1]), file.read_lines())
    for line_number, raw_line in lines:
        line = raw_line.strip()
        if not line:
            continue
        if line.startswith('"') or line.endswith('"'):
            line = _unquote_line(line)
        match = _ROW.fullmatch(line)
        if not match:
            cause = f"expected 'image.jpg#0', a tab and a caption only; got {line[:200]!r}."
            raise file.create_error(f"line {line_number}", cause)
        image, caption = match.groups("")
        yield Example(image, image, [caption], file.split, file.split_label)


def _unquote_line(line: str) -> str:
    """Undo spreadsheet quoting, which covers every cell or those with a comma or quote. Keep any other quotes."""
    try:
        cells = next(csv.reader([line], delimiter="\t", strict=True))
    except csv.Error:
        return line
    is_spreadsheet_quoting = line.startswith('"') or "," in cells[-1] or '"' in cells[-1]
    return "\t".join(cells).strip() if is_spreadsheet_quoting else line
