"""Word-level ids for metrics, which count whole words even if the generator emits subwords."""

import numpy as np
import torch
from torch import Tensor

from captionry.text.subwords import Subwords
from captionry.text.tokenized import TokenizedCaptions
from captionry.text.vocabulary import END, Vocabulary, mask_end_token


class WordLevelCaptions:
    """The references of a split as word ids, and the conversion of generated captions to the same ids."""

    def __init__(self, captions: TokenizedCaptions) -> None:
        self._vocabulary = captions.words
        self.references = captions
        if isinstance(captions.words, Subwords):
            self.references = TokenizedCaptions(captions.iterate_texts(), Vocabulary([]))

    def convert_to_words(self, token_ids: Tensor) -> Tensor:
        """Convert [images, captions, length] from the generator's ids. A caption without END stays without it."""
        if not isinstance(self._vocabulary, Subwords):
            return token_ids
        texts = [[self._vocabulary.to_text(caption) for caption in captions] for captions in token_ids.tolist()]
        retokenized = TokenizedCaptions(texts, self.references.words)
        word_ids = retokenized.get_padded_batch(np.arange(len(texts))).to(token_ids.device)
        has_end = (token_ids == END).any(-1, keepdim=True)
        return torch.where(has_end, word_ids, mask_end_token(word_ids))
