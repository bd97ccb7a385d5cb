"""The names that datasets use for splits, in columns, file names and directory names."""

import re

from captionry.data.example import Split

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "restval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
# A label is a split name in any case, with an optional number: `val2017`.
SPLIT_LABEL = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?![a-z])\d*", re.IGNORECASE)


def parse_split_label(label: str) -> Split | None:
    """Return the split that `label` denotes, or None if it is not a split label."""
    match = SPLIT_LABEL.fullmatch(label)
    return SPLIT_NAMES[match[1].lower()] if match else None
