"""`CaptionFile`, the input of every reader."""

import functools
import json
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from captionry.config.sections import DataSettings
from captionry.data.columns import TEXT
from captionry.data.example import Split
from captionry.data.readers.split_names import SPLIT_LABEL, parse_split_label
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.paths import Location
from captionry.storage.result_cache import ResultCache
from captionry.utils.errors import CaptionryError

MAX_FILE_BYTES = 4 * 2**30
JSON_DEPTH_MESSAGE = "the JSON nesting exceeds the recursion limit of the parser."

_SAMPLE_BYTES = 2**16
_MAX_PREAMBLE_LINES = 30
_JSON_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"|[\[\]{}]')
_REPORTED_JSON_DEPTH = 500  # below the depth at which `json` raises RecursionError


@dataclass
class CaptionFile:
    location: Location
    name: str  # the path relative to the dataset directory
    settings: DataSettings
    store: Location | None
    notes: list[str] = field(default_factory=list)  # messages for the user about how the file was interpreted
    # Shared by the files of a dataset: the name of each embedded image, by split, path and content digest.
    embedded_names: dict[tuple[str, str | None, str], str] = field(default_factory=dict)
    inferred_prompt_column: str | None = None  # set if `prompt` was read as the captions, and other columns were not

    def __str__(self) -> str:
        return str(self.location)

    def has_suffix(self, *suffixes: str) -> bool:
        return self.name.lower().endswith(suffixes)

    @functools.cached_property
    def split_label(self) -> str:
        """The label, such as `val2017`, in the file name or else in the nearest directory name. Empty if absent."""
        matches = map(SPLIT_LABEL.search, reversed(self.name.split("/")))
        return next((match[0] for match in matches if match), "")

    @functools.cached_property
    def split(self) -> Split | None:
        return parse_split_label(self.split_label)

    @functools.cached_property
    def image_prefix(self) -> str:
        """The prefix of the image names. In Hugging Face metadata files, names are relative to the file's directory."""
        directory, name = posixpath.split(self.name)
        return posixpath.join(directory, "") if name.lower().startswith("metadata.") else ""

    @functools.cached_property
    def head(self) -> str:
        """The first `_SAMPLE_BYTES` of the file as text, without leading whitespace."""
        return self.location.sample(0, _SAMPLE_BYTES).lstrip()

    @property
    def tail(self) -> str:
        """The last `_SAMPLE_BYTES` of the file as text."""
        return self.location.sample(max(0, self._get_size() - _SAMPLE_BYTES), _SAMPLE_BYTES)

    def get_head_lines(self, max_lines: int = _MAX_PREAMBLE_LINES) -> list[str]:
        """Return the first `max_lines` lines that are not blank."""
        return [line for line in re.split(r"[\r\n]+", self.head) if line.strip()][:max_lines]

    def read_lines(self) -> Iterator[tuple[int, str]]:
        """Iterate over pairs of a 1-based line number and a line with its terminator."""
        self._check_size()
        return enumerate(self.location.iterate_lines(strict=True), 1)

    def read_json(self, **options: Any) -> Any:
        self._check_size()
        try:
            return self.location.read_json(**options)
        except CaptionryError as error:
            if not isinstance(error.__cause__, RecursionError):
                raise
            line_number = _find_deep_nesting(self.location.read_text())
            raise self.create_error(f"line {line_number}", JSON_DEPTH_MESSAGE) from None

    def load_index(self, build_index: Callable[[], Any], version: int, *key_inputs: Any) -> Any:
        """Return the JSON value of `build_index()`, cached in the store. An entry of another `version` is not used."""
        if not self.store:
            return build_index()
        key = compute_cache_key(str(self.location), self.location.get_version(), self.name, *key_inputs)
        entry_key = compute_cache_key(key, version)
        cache = ResultCache(self.store, "readings", key)
        serialized = cache.find(pa.array([entry_key], TEXT))[0].as_py()
        if serialized is None:
            serialized = json.dumps(build_index())
            cache.write({entry_key: serialized})
        return json.loads(serialized)

    def create_error(self, position: str, cause: object) -> CaptionryError:
        """Return an error for `cause` at `position` in this file, such as "line 3"."""
        return CaptionryError(f"{self}, {position}: {cause}")

    def _get_size(self) -> int:
        stat = self.location.get_stat()
        return stat.size if stat else 0

    def _check_size(self) -> None:
        size = self._get_size()
        if size > MAX_FILE_BYTES:
            raise CaptionryError(
                f"{self} ({size:,} bytes) is larger than the limit of {MAX_FILE_BYTES // 2**30} GiB for text files. "
                "Convert it to Parquet."
            )


def _find_deep_nesting(text: str) -> int:
    """Return the number of the line on which JSON `text` first reaches `_REPORTED_JSON_DEPTH`."""
    depth = 0
    for token in _JSON_STRING_OR_BRACKET.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        if depth == _REPORTED_JSON_DEPTH:
            return text.count("\n", 0, token.start()) + 1
    return 1
