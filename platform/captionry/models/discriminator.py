"""The discriminators of Chen et al. (2019). Each encodes the projected image, then the words, and outputs one logit.

A dot product of the image with the encoded text and the word embeddings is added to that logit. Without it, matching is
learned slowly: the RNN receives the image many steps before the last word, and few CNN windows contain the image.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from captionry.config.sections import DiscriminatorSettings
from captionry.encoders.features import Features, FeatureShape
from captionry.models.cpu_kernels import Dropout
from captionry.models.layers import FeatureModel
from captionry.models.unroll import unroll
from captionry.text.vocabulary import PAD

_KERNEL_SIZES = (1, 2, 3, 5)


class RnnTextEncoder(nn.LSTM):
    """Encodes a sequence as the LSTM's hidden state at its last token."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, batch_first=True)

    def encode_sequences(self, sequences: Tensor, last_indices: Tensor) -> Tensor:
        """Map `sequences` [sequences, length, width], which end at `last_indices`, to [sequences, width]."""
        outputs = unroll(self, sequences, last_indices + 1, [])
        return outputs[torch.arange(len(outputs), device=outputs.device), last_indices]


class CnnTextEncoder(nn.Module):
    """Encodes a sequence by convolutions of several kernel sizes, ReLU, max pooling over time, and a highway layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        channel_groups = torch.arange(width).tensor_split(len(_KERNEL_SIZES))
        self.filters = nn.ModuleList(
            nn.Conv1d(width, len(channels), kernel_size)
            for channels, kernel_size in zip(channel_groups, _KERNEL_SIZES, strict=True)
        )
        self.highway = nn.Linear(width, 2 * width)

    def encode_sequences(self, sequences: Tensor, last_indices: Tensor) -> Tensor:
        """Map `sequences` [sequences, length, width], which end at `last_indices`, to [sequences, width]."""
        outputs = []
        for convolution, kernel_size in zip(self.filters, _KERNEL_SIZES, strict=True):
            # The convolution is causal, so no window up to the last token contains a PAD token.
            outputs.append(convolution(functional.pad(sequences, (0, 0, kernel_size - 1, 0)).mT))
        is_token = torch.arange(sequences.shape[1], device=last_indices.device) <= last_indices[:, None]
        pooled = (torch.cat(outputs, dim=1).relu() * is_token[:, None]).amax(-1)
        gate, transformed = self.highway(pooled).chunk(2, dim=-1)
        return torch.lerp(pooled, transformed.relu(), gate.sigmoid())


class Discriminator(FeatureModel):
    """Classifies whether a caption is a human-written caption of the image."""

    def __init__(self, settings: DiscriminatorSettings, shape: FeatureShape, vocabulary_size: int) -> None:
        super().__init__(shape)
        self.dropout = Dropout(settings.dropout)
        self.image_projection = nn.Linear(shape.pooled, 2 * settings.width)
        self.embedding = nn.Embedding(vocabulary_size, settings.width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        # The text encoder. Its attribute name is a key of the stored weights.
        self.reader = RnnTextEncoder(settings.width) if settings.kind == "rnn" else CnnTextEncoder(settings.width)
        self.output = nn.Linear(settings.width, 1)

    def forward(self, features: Features, captions: Tensor) -> Tensor:
        """Return the logits [images, captions] for `captions` [images, captions, length]."""
        image_count, caption_count, _ = captions.shape
        pooled = self.dropout(self.standardize(features.pooled, "pooled"))
        image_token, image_query = self.image_projection(pooled).chunk(2, -1)
        embeddings = self.dropout(self.embedding(captions))
        sequences = torch.cat([image_token[:, None, None].expand(-1, caption_count, 1, -1), embeddings], dim=2)

        is_token = (captions != PAD)[..., None]
        lengths = is_token.sum(2)
        # The image token has index 0, so a caption's length is the index of its last token.
        encoded = self.reader.encode_sequences(sequences.flatten(0, 1), lengths.flatten())
        encoded = encoded.view(image_count, caption_count, -1)
        text_key = encoded + (embeddings * is_token).sum(2) / lengths.sqrt()
        logits = self.output(encoded).squeeze(-1)
        return logits + (text_key * image_query[:, None]).sum(-1) / encoded.shape[-1] ** 0.5
