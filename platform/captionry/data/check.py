"""Detection of images that cannot be decoded, without loading an encoder."""

import os
from concurrent.futures import ThreadPoolExecutor

from captionry.data.table import ExampleTable
from captionry.images import open_image
from captionry.storage.paths import Location
from captionry.utils.errors import ImageError
from captionry.utils.events import Progress, ProgressEvent

_BATCH_SIZE = 16
_MAX_THREADS = 8
_TASK_NAME = "Checking images"


def find_unreadable_images(examples: ExampleTable, root: Location, progress: Progress) -> dict[str, str]:
    """Decode each image, and return the error message for each path that fails."""
    examples = examples[examples.argsort_by("path")]  # archive members are fastest to read in file order
    image_count = len(examples)

    def check_batch(start: int) -> dict[str, str]:
        batch_errors = {}
        for path in examples[start : start + _BATCH_SIZE].iterate_column("path"):
            try:
                open_image(root.with_path(path), min_side=1)
            except ImageError as error:
                batch_errors[path] = str(error)
        return batch_errors

    errors: dict[str, str] = {}
    starts = range(0, image_count, _BATCH_SIZE)
    if image_count:
        progress(ProgressEvent(_TASK_NAME, 0, image_count))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        for start, batch_errors in zip(starts, pool.map(check_batch, starts), strict=True):
            errors |= batch_errors
            progress(ProgressEvent(_TASK_NAME, min(start + _BATCH_SIZE, image_count), image_count))
    return errors
