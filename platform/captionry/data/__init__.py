"""Reading of caption datasets into one table of images, captions and splits."""

from captionry.data.dataset import Dataset
from captionry.data.example import SPLITS, Example, Skipped, Split
from captionry.data.loading import read_captions, read_dataset
from captionry.data.table import ExampleTable

__all__ = ["SPLITS", "Dataset", "Example", "ExampleTable", "Skipped", "Split", "read_captions", "read_dataset"]
