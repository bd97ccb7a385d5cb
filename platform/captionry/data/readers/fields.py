"""Mapping of a table's columns to the image, the captions, the split and the group of an example."""

import re
from collections.abc import Sequence
from typing import Any

from captionry.config.sections import DataSettings
from captionry.data.example import Example
from captionry.data.readers.caption_file import CaptionFile
from captionry.data.readers.values import (
    InvalidFieldError,
    parse_captions,
    parse_groups,
    parse_id,
    parse_split,
    parse_text,
)
from captionry.images.file_names import IMAGE_SUFFIX
from captionry.utils.formatting import format_truncated_list

# In order of priority. Paths precede file names, which are not unique across directories.
_IMAGE_COLUMN_NAMES = (
    *("imagepath", "imgpath", "filepath", "path"),
    *("image", "img", "filename", "imagename", "imagefile", "imagefilename", "imgname", "file", "photo", "picture"),
    *("jpg", "png", "webp"),
    *("imageid", "imgid"),
)
_CAPTION_NAME = re.compile(r"captions?\d*")
_FALLBACK_CAPTION_NAME = re.compile(r"(?:text|txt|sentence|description|comment|alt|alttext|prompt|raw|title)s?\d*")
_PROMPT_NAME = re.compile(r"prompts?\d*")
_QUESTION_NAME = re.compile(r"(?:question|instruction|query)s?\d*")
_ANSWER_NAME = re.compile(r".*(?:response|answer|completion)s?(?:text)?\d*")
_OUTPUT_NAME = re.compile(r"(?:model)?(?:output|target|reply|assistant|generation|generated|chosen)s?(?:text)?\d*")
_NUMBERED_IMAGE = re.compile(rf"({IMAGE_SUFFIX})#(?:\w+#)?\d+\Z", re.IGNORECASE)


def normalize_name(name: str) -> str:
    """Remove case and punctuation, so that `File Name`, `file_name` and `fileName` are equal."""
    return re.sub(r"[\W_]+", "", name.casefold())


def strip_caption_number(image: str) -> str:
    """Convert a Flickr caption id such as `a.jpg#0` to the image name."""
    return _NUMBERED_IMAGE.sub(r"\1", image) if "#" in image else image


def has_required_columns(names: Sequence[str], settings: DataSettings) -> bool:
    """Return whether `names` includes an image column and a caption column."""
    return bool(_find_image_columns(names, settings) and _find_caption_columns(names, settings))


class ColumnMapping:
    """The indices of the columns that are read. A missing or ambiguous column raises `InvalidFieldError`."""

    def __init__(self, names: Sequence[str], file: CaptionFile, image_index: int | None = None) -> None:
        settings = file.settings
        self.names = names
        self._file = file
        image_indices = _find_image_columns(names, settings) if image_index is None else [image_index]
        self.image_index = self._require_columns(image_indices, settings.image_column, "image")[0]
        caption_indices = _find_caption_columns(names, settings)
        self.caption_indices = self._require_columns(caption_indices, settings.caption_column, "caption")
        self._check_unambiguous_captions()
        self.split_index = self._find_optional_column(settings.split_column, "split", default_name="split")
        self.group_index = self._find_optional_column(settings.group_column, "group")
        indices = {self.image_index, *self.caption_indices, self.split_index, self.group_index}
        self.used_indices = sorted(index for index in indices if index is not None)

        if len(names) > len(self.used_indices):
            file.notes.append(
                f"The image column is '{names[self.image_index]}', and the captions are read from "
                f"{self._format_names(self.caption_indices)}."
            )
            caption_name = names[self.caption_indices[0]]
            if not settings.caption_column and _PROMPT_NAME.fullmatch(normalize_name(caption_name)):
                file.inferred_prompt_column = caption_name

    def build_example(self, row: Any, image: str | None = None) -> Example:
        """Parse `row`, which is subscripted by column index. `image` overrides the row's image name."""
        file = self._file
        names = self.names
        image_id = image or parse_id(row[self.image_index], names[self.image_index])
        if type(image_id) is str and not image:
            image_id = file.image_prefix + strip_caption_number(image_id)
        allow_objects = bool(file.settings.caption_column)
        captions = []
        for index in self.caption_indices:
            captions += parse_captions(row[index], names[index], allow_objects)
        split = file.split
        directory = file.split_label
        if self.split_index is not None:
            split = parse_split(row[self.split_index], names[self.split_index]) or split
            directory = directory or parse_text(row[self.split_index], names[self.split_index]).strip().lower()
        groups = () if self.group_index is None else parse_groups(row[self.group_index], names[self.group_index])
        return Example(str(image_id), image_id, captions, split, directory, groups=groups)

    def _check_unambiguous_captions(self) -> None:
        """Reject caption candidates whose names differ by more than a trailing number."""
        candidates = list(self.caption_indices)
        if not self._file.settings.caption_column:
            response_indices = _find_response_columns(self.names, self.caption_indices[0])
            candidates += [index for index in response_indices if index != self.image_index]
        base_names = {normalize_name(self.names[index]).rstrip("0123456789") for index in candidates}
        if len(base_names) > 1:
            raise InvalidFieldError(
                f"the caption column is ambiguous: {self._format_names(candidates)}. Select one with --caption-column."
            )

    def _require_columns(self, indices: list[int], configured_name: str | None, role: str) -> list[int]:
        if not indices:
            expected = f"column '{configured_name}'" if configured_name else f"{role} column"
            available = format_truncated_list([repr(name[:40]) for name in self.names], 20)
            raise InvalidFieldError(f"there is no {expected} among {available}. Specify it with --{role}-column.")
        return indices

    def _find_optional_column(self, configured_name: str | None, role: str, default_name: str = "") -> int | None:
        if configured_name:
            return self._require_columns(_find_by_name(self.names, configured_name), configured_name, role)[0]
        indices = _find_by_name(self.names, default_name) if default_name else []
        return indices[0] if indices else None

    def _format_names(self, indices: list[int]) -> str:
        return format_truncated_list([f"'{self.names[index]}'" for index in indices])


def _find_image_columns(names: Sequence[str], settings: DataSettings) -> list[int]:
    expected_names = (settings.image_column,) if settings.image_column else _IMAGE_COLUMN_NAMES
    return [index for name in expected_names for index in _find_by_name(names, name)]


def _find_caption_columns(names: Sequence[str], settings: DataSettings) -> list[int]:
    if settings.caption_column:
        numbered_name = re.compile(rf"{re.escape(normalize_name(settings.caption_column))}\d+")
        return _find_by_name(names, settings.caption_column) or _find_by_pattern(names, numbered_name)
    return _find_by_pattern(names, _CAPTION_NAME) or _find_by_pattern(names, _FALLBACK_CAPTION_NAME)


def _find_response_columns(names: Sequence[str], caption_index: int) -> list[int]:
    """Return the columns that suggest an instruction dataset, whose `prompt` or `text` is the model's input."""
    caption_name = normalize_name(names[caption_index])
    if _PROMPT_NAME.fullmatch(caption_name):
        return _find_by_pattern(names, _ANSWER_NAME) + _find_by_pattern(names, _OUTPUT_NAME)
    if caption_name == "text" and not _find_by_pattern(names, _QUESTION_NAME):
        return _find_by_pattern(names, _ANSWER_NAME)
    return []


def _find_by_name(names: Sequence[str], expected_name: str) -> list[int]:
    """Return the indices of the exact matches, or else of the matches after normalization."""
    exact_indices = [index for index, name in enumerate(names) if name == expected_name]
    return exact_indices or _find_by_pattern(names, re.compile(re.escape(normalize_name(expected_name))))


def _find_by_pattern(names: Sequence[str], pattern: re.Pattern[str]) -> list[int]:
    return [index for index, name in enumerate(names) if name and pattern.fullmatch(normalize_name(name))]
