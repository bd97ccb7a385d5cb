"""One trained model through Python, HTTP and `caption`."""

import functools
import importlib
import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterable

import psutil

from benchmarks import clients, generated, interleaving, measure
from benchmarks.measure import Table
from benchmarks.ratios import SHORT, train
from benchmarks.workload import Workload
from captionry import Captioner
from captionry.storage.bundle_paths import find_bundle

CLIENTS = 16
_ROUNDS = 7
_REQUESTS = 48
_BATCH_IMAGES = 640


def get_model(workload: Workload) -> str:
    if not workload.model:
        train(workload, "mle", SHORT | {"gan.epochs": 0})
    return str(workload.model or workload.scratch / "run")


def load_photos(workload: Workload) -> list[bytes]:
    if workload.real_photos:
        return [file.read_bytes() for file in sorted(workload.real_photos.glob("*.jpg"))]
    return [generated.generate_photo(seed) for seed in range(40)]


def measure_interfaces(workload: Workload) -> Table:
    """Report medians over the rounds. A ratio is computed within each round, and has its range in brackets."""
    yield "Captioning", "First caption", "One photo", "One of 12 megapixels", "Photos a second", "Memory"
    model = get_model(workload)
    Captioner.load(model)  # exports the encoder, if that is still to do
    systems = {
        "`Captioner`": functools.partial(_in_python, workload, model),
        "`serve`": functools.partial(_over_http, workload, model, "captionry_jobs.serve"),
        "Baseline": functools.partial(_over_http, workload, model, "benchmarks.textbook_server"),
    }
    results = dict(zip(systems, interleaving.run_interleaved(list(systems.values())), strict=True))
    keys = "first", "small", "large", "rate"
    for name, values in results.items():
        first, small, large, rate = (statistics.median(values[key]) for key in keys)
        memory = f"{max(values['memory']) / 1e9:.1f} GB"
        yield name, f"{first:.1f} s", f"{1000 * small:.0f} ms", f"{1000 * large:.0f} ms", f"{rate:.1f}", memory
    for name in ("`Captioner`", "Baseline"):
        yield f"`serve` / {name}", *(_format_ratio(results["`serve`"][key], results[name][key]) for key in keys), ""


def measure_batch(workload: Workload) -> Table:
    """Time each command from start to exit, with an empty store."""
    yield f"Command, on {_BATCH_IMAGES} photos", "Photos a second", "Of `extract`'s", "Peak memory"
    model = get_model(workload)
    data = generated.write_dataset(workload.scratch / "batch", _BATCH_IMAGES, (32, 32))
    for file, photo in zip(sorted(data.glob("images/*")), itertools.cycle(load_photos(workload))):
        file.write_bytes(generated.make_distinct(photo, file.name))
    caption = ["caption", data, "--model", model, "--output", workload.scratch / "batch.jsonl", "--overwrite"]
    seconds = []
    for name, words in (
        ("`extract`", ["extract", data, "--recipe", find_bundle(model) / "recipe.yaml"]),
        ("`caption` on Ray", [*caption, "--address", "local"]),
        ("`caption` in process", caption),
    ):
        workload.clear_store("batch")
        measured = measure.run_command(*words, "--store", workload.store / "batch")
        seconds.append(measured.seconds)
        yield name, f"{_BATCH_IMAGES / seconds[-1]:.1f}", f"{seconds[0] / seconds[-1]:.0%}", measured.memory


def _format_ratio(ours: list[float], baseline_values: list[float]) -> str:
    ratios = [values / baseline_value for values, baseline_value in zip(ours, baseline_values, strict=True)]
    return f"{statistics.median(ratios):.2f}" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)


def _in_python(workload: Workload, model: str) -> interleaving.Measurements:
    captioner = Captioner.load(model)
    yield from _time(workload, captioner.caption, captioner.caption)


def _over_http(workload: Workload, model: str, server: str) -> interleaving.Measurements:
    from captionry_jobs.runtime.cluster import Cluster

    cluster = Cluster("local", workload.scratch / f"{server}.log")
    with importlib.import_module(server).serving(model, port=0, cluster=cluster) as url:

        def request_captions(photos: list[bytes], count: int) -> list[str]:
            captions = [reply.caption for reply in clients.send_closed_loop(url, photos, count) if reply.caption]
            if len(captions) < len(photos):
                raise SystemExit("A request was not answered with a caption.")
            return captions

        yield from _time(
            workload, lambda photos: request_captions(photos, 1), lambda photos: request_captions(photos, CLIENTS)
        )


def _time(
    workload: Workload, one: Callable[[list[bytes]], list], many: Callable[[list[bytes]], list]
) -> interleaving.Measurements:
    def measure_seconds(photos: Iterable[bytes]) -> float:
        return statistics.median(timeit.timeit(functools.partial(one, [photo]), number=1) for photo in photos)

    one([generated.generate_photo(0)])
    first = time.time() - psutil.Process().create_time()
    photos = itertools.cycle(load_photos(workload))
    large = generated.generate_photo(0, generated.PHONE_PHOTO_SIZE)
    many(list(itertools.islice(photos, CLIENTS)))
    yield "first", first
    for _ in range(_ROUNDS):
        yield "small", measure_seconds(itertools.islice(photos, 10))
        yield "large", measure_seconds([large] * 3)
        yield (
            "rate",
            measure.measure_rate(lambda batch: len(many(batch)), [list(itertools.islice(photos, _REQUESTS))], 0),
        )
