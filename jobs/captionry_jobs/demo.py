"""The `demo` job: the whole pipeline on synthetic images of shapes, ending with captions over HTTP."""

import json
import logging
import tempfile
import urllib.request
from typing import Any, NamedTuple

from captionry.data.synthetic import SyntheticImage, draw_images, write_shapes
from captionry.images.file_names import is_ignored_file
from captionry.recipe import load_recipe
from captionry.storage.overwrite import require_writable
from captionry.storage.paths import Location, PathLike
from captionry.utils.errors import CaptionryError
from captionry.utils.events import Progress, ignore_event, with_log_forwarding
from captionry_jobs.run import run
from captionry_jobs.runtime.cluster import Cluster
from captionry_jobs.serve import serving

logger = logging.getLogger(__name__)

_SPLIT_SIZES = {"train": 480, "val": 60, "test": 60}
_UNSEEN_IMAGE_COUNT = 20
_REQUEST_TIMEOUT_SECONDS = 60


class DemoResult(NamedTuple):
    report: dict[str, Any]
    predictions: list[tuple[SyntheticImage, str]]  # images outside the data set, with the server's captions


@with_log_forwarding
def demo(
    out: PathLike, *, overwrite: bool = False, cluster: Cluster | None = None, progress: Progress = ignore_event
) -> DemoResult:
    """Write the data, the store and the run to `out`. Only the downloaded encoder is stored elsewhere."""
    directory = Location.from_uri(out)
    cluster = cluster or Cluster("local")
    logger.info(f"Drawing {sum(_SPLIT_SIZES.values())} images in {directory / 'data'}")
    _write_data(directory / "data", overwrite)
    data = str(directory / "data")
    store = str(directory / "store")
    model = str(directory / "run")
    with cluster.connect():
        recipe = load_recipe("demo")
        report = run(data, model, recipe=recipe, store=store, overwrite=overwrite, cluster=cluster, progress=progress)
        with serving(model, port=0, cluster=cluster, progress=progress) as url:
            logger.info(f"Sending {_UNSEEN_IMAGE_COUNT} new images to {url}/caption")
            images = draw_images(_UNSEEN_IMAGE_COUNT, "unseen")
            return DemoResult(report, [(image, _request_caption(url, image)) for image in images])


def _write_data(directory: Location, overwrite: bool) -> None:
    """Write the files of the demo's data set that `directory` lacks, unless it holds another data set."""
    with tempfile.TemporaryDirectory() as temporary_path:
        generated = Location.from_uri(temporary_path)
        write_shapes(generated, _SPLIT_SIZES)
        contents = {name: (generated / name).read_bytes() for name in generated.list_files()}
    existing = {name for name in directory.list_files() if not is_ignored_file(name)}
    unchanged = {name for name in existing & contents.keys() if (directory / name).read_bytes() == contents[name]}
    annotations = {name for name in contents if name.endswith(".json")}
    if annotations <= unchanged:
        # An earlier demo wrote this data set. Its images may differ if another release of Pillow encoded them.
        return
    unrelated = existing - contents.keys()
    if unrelated:
        raise CaptionryError(f"{directory / min(unrelated)} is not part of the demo's data set. Use another --out.")
    # The annotations are written last, because they mark the data set as complete.
    missing = sorted(contents.keys() - unchanged, key=lambda name: (name in annotations, name))
    require_writable([directory / name for name in missing], overwrite)
    for name in missing:
        (directory / name).write_bytes(contents[name])


def _request_caption(url: str, image: SyntheticImage) -> str:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{url}/caption", image.png, timeout=_REQUEST_TIMEOUT_SECONDS) as response:
        return json.load(response)["caption"]
