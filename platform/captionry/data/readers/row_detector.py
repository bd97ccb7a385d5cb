"""Detection of table rows between two stray quotes, which a CSV parser returns as one multiline cell."""

import re
from dataclasses import dataclass

from captionry.data.readers.fields import strip_caption_number
from captionry.images.file_names import is_image_name

_DIGIT = re.compile(r"\d")
_QUOTED_CELL = re.compile(r'".*"')
_THOUSANDS_GROUP = re.compile(r"\d{3} ")


@dataclass(frozen=True)
class RowDetector:
    delimiter: str
    column_count: int
    image_index: int

    def contains_row(self, record: list[str]) -> bool:
        """Return whether a multiline cell of the parsed `record` contains the image cell of another row."""
        reference_image = self._get_image(record)
        for index, cell in enumerate(record):
            first_line, *other_lines = cell.split("\n")
            if other_lines and index < self.image_index:
                cells = record[:index] + first_line.split(self.delimiter)
                if self._is_row(cells, reference_image, self.column_count):
                    return True
            # The last of the rows ends with this cell.
            min_cell_count = max(2, index + 1)
            if any(self._is_row(line.split(self.delimiter), reference_image, min_cell_count) for line in other_lines):
                return True
        return False

    def are_rows(self, lines: list[str]) -> bool:
        """Return whether `lines` are unquoted rows, each with an image and a cell for every column."""
        rows = [line.split(self.delimiter) for line in lines]
        if any(_QUOTED_CELL.fullmatch(cell.strip()) for cell in rows[0]):
            return False
        return all(len(cells) >= self.column_count and self._get_image(cells) for cells in rows)

    def _get_image(self, cells: list[str]) -> str:
        if len(cells) <= self.image_index:
            return ""
        return strip_caption_number(cells[self.image_index].strip('" \n'))

    def _is_row(self, cells: list[str], reference_image: str, min_cell_count: int) -> bool:
        image = self._get_image(cells)
        if is_image_name(image):
            return True
        if is_image_name(reference_image) or not image or len(cells) < min_cell_count:
            return False
        # The table identifies its images without a suffix. Prose has no tabs, but it has the other delimiters.
        if self.delimiter == "\t":
            return True
        is_number = cells[0].isdigit() and _THOUSANDS_GROUP.match(cells[1])
        if is_number or cells[1].startswith(" ") or (" " in image and " " not in reference_image):
            return False
        return bool(_DIGIT.search(image)) or not _DIGIT.search(reference_image)
