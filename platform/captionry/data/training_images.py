"""The record of the images that a model was trained on, by content, so that evaluation can exclude them."""

from dataclasses import dataclass, replace

import numpy as np

from captionry.data.dataset import Dataset
from captionry.data.example import Skipped
from captionry.data.table import ExampleTable
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import format_count

_HASH_DIGITS = 16  # hexadecimal digits of an image's digest
_STORED_DTYPE = ">u8"  # big-endian, so that the stored bytes are the first 8 of the SHA-256


@dataclass(frozen=True)
class TrainingImages:
    hashes: np.ndarray  # [images], uint64, sorted and distinct
    is_complete: bool  # False if the model, or one that it was fine-tuned from, has no record

    @classmethod
    def from_examples(cls, examples: ExampleTable) -> "TrainingImages":
        return cls(np.unique(_get_hashes(examples)), is_complete=True)

    @classmethod
    def create_unknown(cls) -> "TrainingImages":
        return cls(np.empty(0, np.uint64), is_complete=False)

    @classmethod
    def from_bytes(cls, data: bytes, is_complete: bool) -> "TrainingImages":
        return cls(np.frombuffer(data, _STORED_DTYPE).astype(np.uint64), is_complete)

    def to_bytes(self) -> bytes:
        return self.hashes.astype(_STORED_DTYPE).tobytes()

    def __or__(self, other: "TrainingImages") -> "TrainingImages":
        return TrainingImages(np.union1d(self.hashes, other.hashes), self.is_complete and other.is_complete)

    def exclude_from(self, dataset: Dataset, split: str) -> Dataset:
        """Return `dataset` without the recorded images in `split`, and with a note of their count."""
        in_split = np.full(len(dataset.examples), True) if split == "all" else dataset.examples.is_in("split", [split])
        in_split &= ~dataset.examples.is_in("digest", [""])
        is_trained = np.zeros(len(dataset.examples), bool)
        is_trained[in_split] = np.isin(_get_hashes(dataset.examples[in_split]), self.hashes)
        trained_count = int(is_trained.sum())
        if not trained_count:
            return dataset
        if trained_count == in_split.sum():
            raise CaptionryError(
                f"The model is trained on every image of split '{split}' of {dataset.source} "
                f"({format_count(trained_count, 'image')}), so none is left to score. Use other images for that split."
            )
        note = (
            f"Excluded {trained_count:,} of the {in_split.sum():,} images of split '{split}': "
            "the model is trained on identical files."
        )
        excluded_names = dataset.examples[is_trained].iterate_column("image")
        excluded = [Skipped(name, "identical to a training image") for name in excluded_names]
        return replace(
            dataset,
            examples=dataset.examples[~is_trained],
            skipped=dataset.skipped + excluded,
            notes=[*dataset.notes, note],
        )


def _get_hashes(examples: ExampleTable) -> np.ndarray:
    """Return the hash of each example that has a digest."""
    prefixes = (int(digest[:_HASH_DIGITS], 16) for digest in examples.iterate_column("digest") if digest)
    return np.fromiter(prefixes, np.uint64)
