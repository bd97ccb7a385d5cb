"""Loading of a `Dataset`: reads the captions, resolves the image paths and completes the splits."""

import posixpath

from captionry.config.sections import DataSettings
from captionry.data.dataset import Dataset, list_skipped
from captionry.data.example import Skipped
from captionry.data.identity import identify_images
from captionry.data.image_lookup import Listing
from captionry.data.readers import read_table
from captionry.data.readers.registry import SUPPORTED_LAYOUTS_MESSAGE
from captionry.data.readers.split_directories import assign_directory_splits
from captionry.data.readers.split_lists import assign_listed_splits
from captionry.data.splits import complete_splits, find_missing_splits
from captionry.data.table import ExampleTable
from captionry.storage.paths import Location, PathLike
from captionry.utils.errors import CaptionryError

MAX_CAPTION_CHARACTERS = 50_000

_ANNOTATION_DIRECTORY_NAMES = ("annotations", "flickr8k_text")


def read_captions(data: PathLike, settings: DataSettings, images: PathLike | None = None) -> Dataset:
    """Read a dataset whose images need not exist. Existing images are used to generate the splits of `read_dataset`."""
    return _load_dataset(Location.from_uri(data), settings, images, store=None, needs_images=False)


def read_dataset(
    data: PathLike, settings: DataSettings, images: PathLike | None = None, store: Location | None = None
) -> Dataset:
    """Read a dataset, and resolve each image's path under `images`, which defaults to the directory of `data`.

    With a `store`, images are identified by content, and the store caches their digests.
    """
    dataset = _load_dataset(Location.from_uri(data), settings, images, store, needs_images=True)
    return dataset.drop_images({"": "no such file"})


def _load_dataset(
    source: Location, settings: DataSettings, images: PathLike | None, store: Location | None, needs_images: bool
) -> Dataset:
    if images and not Location.from_uri(images).is_directory():
        raise CaptionryError(f"There is no directory {Location.from_uri(images)}. Check --images.")
    listing = Listing(source) if source.is_directory() else None
    layout, examples, caption_directory, notes = read_table(source, listing, settings, store)
    examples, uncaptioned_images = assign_listed_splits(examples, caption_directory)

    raw_caption_count = examples.count_captions().sum()
    examples = examples.drop_wordless_captions()
    caption_counts = examples.count_captions()
    skipped = list_skipped(examples[caption_counts == 0], "no caption")
    skipped += [Skipped(image, "no caption") for image in uncaptioned_images]
    examples = examples[caption_counts > 0]
    if not examples:
        raise CaptionryError(f"{source} contains no captions. {SUPPORTED_LAYOUTS_MESSAGE}")
    wordless_count = raw_caption_count - caption_counts.sum()
    if wordless_count:
        notes.append(f"Captions skipped because they contain no word: {wordless_count:,}.")
    _check_caption_lengths(examples, source)

    image_root = Location.from_uri(images) if images else _infer_image_root(source if listing else caption_directory)
    if (needs_images or find_missing_splits(examples)) and examples.is_in("path", [""]).any():
        image_listing = listing if listing and image_root == source else Listing(image_root)
        examples = image_listing.resolve_paths(examples)
        del image_listing  # can have millions of rows
    examples, directory_notes = assign_directory_splits(examples)
    notes += directory_notes
    if listing and needs_images:
        skipped += _list_dangling_links(listing, examples)
    if store:
        examples = identify_images(examples, store, str(image_root), image_root.with_path)

    examples, split_notes, empty_split_causes = complete_splits(examples, settings, image_root)
    notes += split_notes
    if split_notes and not needs_images and examples.is_in("path", [""]).all():
        notes.append("No image was found, so duplicates may be in other splits than during training. Pass --images.")
    is_unassigned = examples.is_in("split", [None])
    skipped += list_skipped(examples[is_unassigned], "in no split")
    return Dataset(
        source, image_root, layout, examples[~is_unassigned], skipped, notes, empty_split_causes=empty_split_causes
    )


def _list_dangling_links(listing: Listing, examples: ExampleTable) -> list[Skipped]:
    """Return the dangling links that no example references. The others are reported as missing files."""
    missing_images = examples[examples.is_in("path", [""])].iterate_column("image")
    missing_names = set(map(posixpath.basename, missing_images))
    unreferenced_links = (path for path in listing.dangling_images if posixpath.basename(path) not in missing_names)
    return [Skipped(path, "dangling symbolic link") for path in unreferenced_links]


def _infer_image_root(directory: Location) -> Location:
    return directory.parent if directory.name.lower() in _ANNOTATION_DIRECTORY_NAMES else directory


def _check_caption_lengths(examples: ExampleTable, source: Location) -> None:
    index, length = examples.find_longest_caption()
    if length > MAX_CAPTION_CHARACTERS:
        raise CaptionryError(
            f"{source}: a caption of {examples[index].image} has {length:,} characters; the limit is "
            f"{MAX_CAPTION_CHARACTERS:,}. Shorten it, or check --caption-column."
        )
