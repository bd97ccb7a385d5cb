"""Reader for CSV, TSV and other delimited text, including files with a preamble, no header or unquoted delimiters."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from captionry.data.example import Example
from captionry.data.readers.caption_file import CaptionFile
from captionry.data.readers.fields import ColumnMapping, has_required_columns, normalize_name, strip_caption_number
from captionry.data.readers.row_detector import RowDetector
from captionry.data.readers.values import InvalidFieldError
from captionry.images.file_names import is_image_name

SUFFIXES = (".csv", ".tsv", ".txt")

_DELIMITERS = "\t|;,"
_FLICKR30K_COLUMNS = ["imagename", "commentnumber", "comment"]
_FLICKR30K_MERGED_CELLS = re.compile(r"\s*(\d+)\s+(.+)\s*")
_UNCLOSED_QUOTE_MESSAGE = 'a quoted cell is not terminated correctly. Close it, and escape a quote inside it as "".'


class _Header(NamedTuple):
    line: str | None  # None if the file has no header
    delimiter: str
    names: list[str]


class _LineReader:
    """Numbered lines, with pushback for those that were read ahead."""

    def __init__(self, lines: Iterator[tuple[int, str]]) -> None:
        self._lines = lines
        self._pending: deque[tuple[int, str]] = deque()

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Yield the remaining lines. All iterators share one read position."""
        while True:
            line = self._pending.popleft() if self._pending else next(self._lines, None)
            if line is None:
                return
            yield line

    def push_back(self, lines: list[tuple[int, str]]) -> None:
        self._pending.extendleft(reversed(lines))


def matches_file(file: CaptionFile) -> bool:
    return _find_header(file) is not None


def read_examples(file: CaptionFile) -> Iterator[Example]:
    lines = _LineReader(file.read_lines())
    header = _find_header(file) or _guess_header(file)
    line_number = 1
    if header.line:
        line_number = next((number for number, line in lines if line.strip() == header.line.strip()), line_number)
    try:
        parser = _RowParser(header, file)
        for line_number, line in lines:  # noqa: B007
            cells = parser.parse_row(line, lines)
            if cells:
                yield parser.columns.build_example(cells)
    except InvalidFieldError as error:
        raise file.create_error(f"line {line_number}", error) from None


class _RowParser:
    def __init__(self, header: _Header, file: CaptionFile) -> None:
        self._delimiter = header.delimiter
        self._names = _strip_trailing_blanks(header.names)
        self._column_count = len(self._names)
        self.columns = ColumnMapping(self._names, file)
        self._is_caption_last = self.columns.caption_indices == [self._column_count - 1]
        self._row_detector = RowDetector(self._delimiter, self._column_count, self.columns.image_index)
        self._is_flickr30k = list(map(normalize_name, self._names)) == _FLICKR30K_COLUMNS
        # In Flickr30k, a space follows each "|", and a quote after that space is caption text.
        self._padding = "" if self._delimiter == "|" else " "
        self._padded_quote = re.compile(rf'" +(?={re.escape(self._delimiter)}|$)')

    def parse_row(self, line: str, next_lines: _LineReader) -> list[str] | None:
        """Return one cell for each column, or None for a blank row or a repeated header of concatenated files."""
        cells = line.split(self._delimiter)
        is_quoted = '"' in line and any(
            cell.lstrip(self._padding).startswith('"') for cell in cells[: self._column_count]
        )
        if is_quoted:
            cells = self._parse_quoted_row(line, next_lines) or cells
        if len(cells) != self._column_count:
            cells = self._fit_to_columns(cells, is_quoted)
        cells = [cell.strip() for cell in cells]
        return cells if any(cells) and cells != self._names else None

    def _parse_quoted_row(self, line: str, next_lines: _LineReader) -> list[str] | None:
        """Return the unquoted cells, or None if the quotes are caption text, as in: "Stop" says the sign."""
        continuation: list[tuple[int, str]] = []
        is_multiline = False

        def read_lines() -> Iterator[str]:
            nonlocal is_multiline
            yield self._strip_quote_padding(line)
            is_multiline = True
            for numbered_line in next_lines:
                continuation.append(numbered_line)
                yield numbered_line[1]

        reader = csv.reader(read_lines(), delimiter=self._delimiter, skipinitialspace=bool(self._padding), strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            cells = None

        if not is_multiline:
            if cells is None and any(cell.rstrip().endswith('"') for cell in line.split(self._delimiter)):
                raise InvalidFieldError(_UNCLOSED_QUOTE_MESSAGE)
            if cells and self._delimiter == "\t" and len(cells) < self._column_count == line.count("\t") + 1:
                return None  # the parser paired the quotes of two cells across a tab
            return cells

        if cells and not self._row_detector.contains_row(cells):
            return cells
        leading_lines = [line, *(text for _, text in continuation if text.strip())][:2]
        if self._delimiter == "\t" and self._row_detector.are_rows(leading_lines):
            next_lines.push_back(continuation)  # plain TSV has no quoting, so each line is a row
            return None
        raise InvalidFieldError(_UNCLOSED_QUOTE_MESSAGE)

    def _strip_quote_padding(self, line: str) -> str:
        """Remove the spaces between a closing quote and the next delimiter."""
        if '" ' not in line:
            return line

        def strip_if_closing(match: re.Match[str]) -> str:
            is_closing = line.count('"', 0, match.end()) % 2 == 0
            return '"' if is_closing else match[0]

        return self._padded_quote.sub(strip_if_closing, line)

    def _fit_to_columns(self, raw_cells: list[str], is_quoted: bool) -> list[str]:
        """Pad a short row, or rejoin an unquoted caption that contains the delimiter. Reject any other row."""
        cells = _strip_trailing_blanks(raw_cells)
        if self._is_flickr30k and len(cells) == 2 and (match := _FLICKR30K_MERGED_CELLS.fullmatch(cells[1])):
            return [cells[0], *match.groups()]  # one row of the published file lacks its second "|"

        # A cell that starts with a space probably continues a sentence.
        caption_index = self.columns.caption_indices[-1]
        is_continuation = [cell.startswith(" ") for cell in cells[caption_index + 1 :]]
        has_extra_cells = len(cells) > self._column_count
        may_rejoin = self._is_caption_last and not is_quoted and self._delimiter != "\t"
        if has_extra_cells and may_rejoin and all(is_continuation):
            return [*cells[:caption_index], self._delimiter.join(cells[caption_index:])]
        is_shifted = (
            len(raw_cells) > self._column_count
            and any(is_continuation[:1])
            and not cells[caption_index].startswith(" ")
        )
        if has_extra_cells or is_shifted:
            raise InvalidFieldError(
                f"expected {self._column_count} cells; got {len(raw_cells)}. Quote a caption that contains "
                f"{self._delimiter!r}, and name every column in the header."
            )
        if cells and len(raw_cells) <= max(self.columns.image_index, self.columns.caption_indices[0]):
            raise InvalidFieldError(
                f"expected an image and a caption separated by {self._delimiter!r}; got "
                f"{self._delimiter.join(cells).strip()[:100]!r}."
            )
        return cells + [""] * (self._column_count - len(cells))


def _find_header(file: CaptionFile) -> _Header | None:
    """Return the implied header if the first line is an image and a caption, and otherwise the first valid header."""
    lines = file.get_head_lines()
    for header in _generate_header_candidates(lines[:1]):
        is_image = [is_image_name(strip_caption_number(cell)) for cell in _strip_trailing_blanks(header.names)]
        if is_image[:2] == [True, False] and (len(is_image) == 2 or header.delimiter == ","):
            return _Header(None, header.delimiter, ["image", "caption"])
        if is_image == [False, True]:
            return _Header(None, header.delimiter, ["caption", "image"])
    candidates = _generate_header_candidates(lines)
    return next((header for header in candidates if has_required_columns(header.names, file.settings)), None)


def _guess_header(file: CaptionFile) -> _Header:
    """Split the first line into the most columns possible, so that the error for a missing column can list them."""
    candidates = _generate_header_candidates(file.get_head_lines(1))
    return max(candidates, key=lambda header: len(header.names), default=_Header(None, ",", [""]))


def _generate_header_candidates(lines: list[str]) -> Iterator[_Header]:
    for line, delimiter in itertools.product(lines, _DELIMITERS):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        yield _Header(line, delimiter, [cell.strip() for cell in cells])


def _strip_trailing_blanks(cells: list[str]) -> list[str]:
    length = len(cells)
    while length and not cells[length - 1].strip():
        length -= 1
    return cells[:length]
