"""The model that ships with Captionry. This directory is its bundle, and README.md its card."""

from pathlib import Path

NAME = "starter"  # the model name that resolves to DIRECTORY on each node
DIRECTORY = Path(__file__).parent
NOTICE = (
    "Using the starter model, which knows Flickr8k's people, dogs and outdoor scenes, and is for research only. "
    f"See {DIRECTORY / 'README.md'}"
)
