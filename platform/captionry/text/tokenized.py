"""The captions of a split as token ids."""

from array import array
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from captionry.text.vocabulary import END, FIRST_WORD, PAD, UNKNOWN, Vocabulary

# A batch is padded to its largest caption count, and a placeholder image in a catalogue can have thousands.
MAX_CAPTIONS_PER_IMAGE = 200


class TokenizedCaptions:
    """The captions of many images, stored in one flat array without padding.

    Each out-of-vocabulary word gets a distinct id from `vocabulary_size` upwards. Rewards can therefore distinguish
    such words as the metric does, while a model receives UNKNOWN.
    """

    def __init__(self, texts: Iterable[list[str]], vocabulary: Vocabulary) -> None:
        """`texts` yields the captions of each image."""
        ids_by_word = vocabulary.get_ids_by_token()
        token_ids = array("i")
        caption_offsets = array("q", [0])
        image_offsets = array("q", [0])
        for captions in texts:
            for caption in captions[:MAX_CAPTIONS_PER_IMAGE]:
                words = vocabulary.split(caption)
                token_ids.extend(ids_by_word.setdefault(word, FIRST_WORD + len(ids_by_word)) for word in words)
                token_ids.append(END)
                caption_offsets.append(len(token_ids))
            image_offsets.append(len(caption_offsets) - 1)
        self.vocabulary_size = len(vocabulary)
        self.words = type(vocabulary)(list(ids_by_word))  # `vocabulary`, extended by the out-of-vocabulary words
        self._token_ids = np.asarray(token_ids)
        self._caption_offsets = np.asarray(caption_offsets)  # [captions + 1]: indices into `_token_ids`
        self._image_offsets = np.asarray(image_offsets)  # [images + 1]: indices into `_caption_offsets`

    def __len__(self) -> int:
        return len(self._image_offsets) - 1

    def iterate_texts(self) -> Iterator[list[str]]:
        """Yield the detokenized captions of each image."""
        for batch in self.iterate_batches():
            for captions in batch.tolist():
                yield [self.words.to_text(caption) for caption in captions if caption[0] != PAD]

    def count_tokens(self, image_indices: np.ndarray) -> np.ndarray:
        """Return the total number of tokens in the captions of each image, [images]."""
        starts = self._caption_offsets[self._image_offsets[image_indices]]
        stops = self._caption_offsets[self._image_offsets[image_indices + 1]]
        return stops - starts

    def get_padded_batch(self, image_indices: np.ndarray, max_length: int | None = None) -> Tensor:
        """Return all captions of the images, [images, captions, length]. Truncation to `max_length` removes END."""
        first_captions = self._image_offsets[image_indices, None]
        stop_captions = self._image_offsets[image_indices + 1, None]
        caption_indices = first_captions + np.arange((stop_captions - first_captions).max())
        starts = self._caption_offsets[np.minimum(caption_indices, stop_captions)]
        lengths = self._caption_offsets[np.minimum(caption_indices + 1, stop_captions)] - starts
        positions = np.arange(lengths.max())[:max_length]
        token_ids = self._token_ids.take(starts[..., None] + positions, mode="clip")
        return torch.from_numpy(np.where(positions < lengths[..., None], token_ids, PAD)).long()

    def iterate_batches(self, max_length: int | None = None, batch_size: int = 512) -> Iterator[Tensor]:
        """Yield the padded captions of all images in order, each batch [images, captions, length]."""
        for start in range(0, len(self), batch_size):
            yield self.get_padded_batch(np.arange(start, min(start + batch_size, len(self))), max_length)

    def sample_targets(
        self, image_indices: np.ndarray, max_count: int, max_length: int, rng: np.random.Generator
    ) -> Tensor:
        """Sample up to `max_count` captions of each image without replacement, [images, captions, length]."""
        captions = self.get_padded_batch(image_indices, max_length)
        is_absent = captions[..., 0] == PAD
        sort_keys = torch.from_numpy(rng.random(captions.shape[:2])) + is_absent
        sampled = captions.take_along_dim(sort_keys.argsort(1)[:, :max_count, None], dim=1)
        return sampled.masked_fill(sampled >= self.vocabulary_size, UNKNOWN)

    def sample_in_vocabulary(
        self, image_indices: np.ndarray, count: int, max_length: int, rng: np.random.Generator
    ) -> Tensor:
        """Sample `count` captions of each image that contain no unknown word, [images, count, length].

        A generator never emits UNKNOWN, so a discriminator would learn to detect that token instead of the language.
        If every caption of an image has an unknown word, those words are removed.
        """
        captions = self.get_padded_batch(image_indices, max_length)
        is_unknown = captions >= self.vocabulary_size
        is_absent = captions[..., 0] == PAD
        penalties = is_unknown.any(-1) + 2 * is_absent
        order = (penalties + torch.from_numpy(rng.random(penalties.shape))).argsort(1)
        usable_counts = (penalties == penalties.amin(1, keepdim=True)).sum(1, keepdim=True)
        caption_indices = order.gather(1, torch.arange(count) % usable_counts)
        sampled = captions.masked_fill(is_unknown, PAD).take_along_dim(caption_indices[..., None], dim=1)
        return sampled.gather(2, torch.argsort(sampled == PAD, stable=True))  # moves all padding to the end
