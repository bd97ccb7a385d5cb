"""The extension point through which training and evaluation read the inputs of a generator."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from captionry.encoders.features import Features


class InputSource(Protocol):
    """Random access to the features of an ordered list of images.

    `captionry.features.store.FeatureReader` reads them from the feature store. Any other object with these two methods
    can replace it, such as one that runs an encoder on demand; it needs no base class or registration. A source is
    pickled to workers, so it should hold paths and not models or features.
    """

    def __len__(self) -> int:
        """Return the number of images."""

    def read(self, indices: Sequence[int] | np.ndarray, /) -> Features:
        """Return `pooled` [len(indices), pooled] and `grid` [len(indices), cells, cell_width], in float16 on the CPU.

        `indices` may be in any order and may repeat. The result for an index must not depend on the other indices or
        on earlier calls, or else results would change with the worker count and on resume. A prefetch thread may call
        this method.
        """
