"""Word vectors in GloVe's text format, where each line has a word followed by the components of its vector."""

import hashlib
from dataclasses import dataclass

import numpy as np

from captionry.storage.paths import Location, PathLike
from captionry.text.vocabulary import Vocabulary
from captionry.utils.errors import CaptionryError

DOWNLOAD_HINT = (
    "Download glove.6B.zip from https://nlp.stanford.edu/projects/glove/, unzip it, and add "
    "--set text.glove=glove.6B.300d.txt."
)

_MAX_COMPONENT_MAGNITUDE = 1e30


@dataclass(frozen=True)
class WordVectors:
    ids: np.ndarray  # [words]: the sorted token ids of the vocabulary words that have a vector
    values: np.ndarray  # [words, width]

    @property
    def checksum(self) -> str:
        return hashlib.sha256(self.ids.tobytes() + self.values.tobytes()).hexdigest()


def read_glove(path: PathLike, vocabulary: Vocabulary) -> WordVectors:
    """Read the vectors of the words in `vocabulary`. The file is streamed, and other words' lines are not parsed."""
    file = Location.from_uri(path)
    if not file.is_file():
        raise CaptionryError(f"There is no GloVe file {file}. Check text.glove. {DOWNLOAD_HINT}")
    if file.name.lower().endswith((".zip", ".gz", ".bin")):
        raise CaptionryError(f"text.glove must be a text file; got {file}. Unpack it, and use one of its .txt files.")

    remaining_ids = vocabulary.get_ids_by_token()
    vectors_by_id = {}
    width = 0  # set by the first vector
    for line_number, line in enumerate(file.iterate_lines(), 1):
        parts = line.split(maxsplit=1)
        if len(parts) < 2:
            continue
        word, remainder = parts
        if width and word not in remaining_ids:
            continue
        fields = remainder.split()
        if not width and len(fields) == 1 and word.isdigit():  # the header line of word2vec and fastText
            continue
        width = width or len(fields)
        if len(fields) > width and not _is_valid_component(fields[0]):  # a phrase that starts with this word
            continue
        if len(fields) != width or not all(map(_is_valid_component, fields)):
            raise CaptionryError(
                f"{file}, line {line_number}: expected a word and {width} numbers; got '{line.strip()[:60]}'. "
                "Check that text.glove is a complete GloVe text file."
            )
        if word in remaining_ids:
            vectors_by_id[remaining_ids.pop(word)] = np.array(fields, np.float32)

    if not width:
        raise CaptionryError(f"{file} contains no word vectors. {DOWNLOAD_HINT}")
    if not vectors_by_id:
        raise CaptionryError(
            f"{file} contains none of the vocabulary's words. Set text.glove to vectors in the captions' language."
        )
    token_ids = sorted(vectors_by_id)
    return WordVectors(np.array(token_ids), np.stack([vectors_by_id[token_id] for token_id in token_ids]))


def _is_valid_component(text: str) -> bool:
    try:
        return abs(float(text)) < _MAX_COMPONENT_MAGNITUDE
    except ValueError:
        return False
