"""A dataset split as training consumes it: tokenized captions and feature readers."""

from dataclasses import dataclass

import numpy as np

from captionry.encoders.features import Features
from captionry.features.store import FeatureReader
from captionry.text.tokenized import TokenizedCaptions


@dataclass(frozen=True)
class TrainingSplit:
    features: FeatureReader
    captions: TokenizedCaptions
    fingerprint: str  # changes if any image or caption changes
    views: FeatureReader  # the views of each image are in consecutive rows

    def __len__(self) -> int:
        return len(self.captions)

    def read_views(self, image_indices: np.ndarray, epoch: int) -> Features:
        """Return the features of one view of each image. Successive epochs cycle through an image's views."""
        view_count = len(self.views) // len(self)
        view_indices = (image_indices + epoch) % view_count
        return self.views.read(image_indices * view_count + view_indices)
