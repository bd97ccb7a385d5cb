"""CHAIR (Rohrbach et al. 2018): how often captions name one of COCO's object classes that the image lacks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from captionry.data import Example
from captionry.text.tokenizer import tokenize

_IRREGULAR_PLURALS = {"men": "man", "women": "woman", "mice": "mouse", "geese": "goose", "calves": "calf"}
# In these pairs one word only modifies the other: a "baby elephant" is no person, and a "toilet seat" no chair.
_ANIMAL_CLASSES = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe")
_COMPOUNDS = {
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMAL_CLASSES},
    "baby animal": None,
    "passenger jet": "airplane",
    "passenger train": "train",
    "toilet seat": "toilet",
    "train track": None,
}


class ChairScores(NamedTuple):
    sentence_rate: float  # CHAIR-s: the share of captions that name an absent class
    instance_rate: float  # CHAIR-i: the share of mentions that do


class Chair:
    def __init__(self, synonyms_file: Path, objects_file: Path) -> None:
        """`synonyms_file` has a comma-separated line for each class. `objects_file` maps each image to its classes."""
        self._labelled_classes: dict[str, list[str]] = json.loads(objects_file.read_text())
        self._class_by_name: dict[str, str | None] = {}
        for line in synonyms_file.read_text().lower().splitlines():
            names = [name.strip() for name in line.split(",")]
            self._class_by_name |= dict.fromkeys(names, names[0])
        self._class_by_name |= _COMPOUNDS
        self._known_words = {word for name in self._class_by_name for word in name.split()}

    def compute_scores(self, examples: Sequence[Example], captions: Sequence[str]) -> ChairScores:
        """An image's true classes are its labelled ones, and those that its references name."""
        absent_counts = []
        mention_count = 0
        for example, caption in zip(examples, captions, strict=True):
            true_classes = set(self._labelled_classes[example.image])
            for reference in example.captions:
                true_classes.update(self.find_classes(reference))
            mentions = self.find_classes(caption)
            mention_count += len(mentions)
            absent_counts.append(sum(mention not in true_classes for mention in mentions))
        sentence_rate = sum(count > 0 for count in absent_counts) / len(absent_counts)
        return ChairScores(sentence_rate, sum(absent_counts) / max(1, mention_count))

    def find_classes(self, caption: str) -> list[str]:
        """Return the class of each mention. A two-word name takes precedence over its words."""
        words = [self._singularize(word) for word in tokenize(caption)]
        classes = []
        index = 0
        while index < len(words):
            name = " ".join(words[index : index + 2])
            if name not in self._class_by_name:
                name = words[index]
            if object_class := self._class_by_name.get(name):
                classes.append(object_class)
            index += len(name.split())
        return classes

    def _singularize(self, word: str) -> str:
        """Only the words of class names matter, so the first candidate that is one of them is taken."""
        candidates = [word, _IRREGULAR_PLURALS.get(word, word), word.removesuffix("s"), word.removesuffix("es")]
        candidates += [word.removesuffix("ies") + "y", word.removesuffix("men") + "man"] * word.endswith(("ies", "men"))
        return next((candidate for candidate in candidates if candidate in self._known_words), word)
