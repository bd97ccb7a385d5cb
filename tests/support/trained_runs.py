"""A data set and a store in which every stage of two recipes is finished, so that commands need no Ray."""

from pathlib import Path
from types import SimpleNamespace

from captionry.features.store import FeatureStore
from captionry.pipeline.runner import StageRunner
from captionry.recipe import load_recipe
from captionry.training.distributed import DistributedContext
from captionry.utils.events import ignore_event
from captionry_jobs.extract import EncodeShard
from captionry_jobs.run import Run, run
from support.factories import CPU, TINY, write_bundles, write_flickr


def build_trained_runs(directory):
    """The run `old` has two members and a GAN phase. The run `new` has neither, and another seed."""
    write_bundles(directory / "encoder")
    split_lists = {"train": range(12), "dev": range(12, 16), "test": range(16, 20)}
    data = write_flickr(directory / "data", 20, split_lists)
    store = directory / "store"
    common = TINY | {"encoder.name": str(directory / "encoder"), "encoder.precision": "float32", "mle.epochs": 1}
    recipes = {
        "old": load_recipe(overrides=common | {"members": 2, "gan.epochs": 1, "gan.lambda": 0}),
        "new": load_recipe(overrides=common | {"seed": 7, "gan.epochs": 0}),
    }
    for name, recipe in recipes.items():
        job = Run.prepare(data, None, recipe, store, ignore_event)
        features = FeatureStore(job.store, job.encoder)
        if features.read_index().select_missing(job.dataset.examples):
            encoding = EncodeShard(features, job.dataset.image_root)
            encoding.start()
            encoding(list(job.dataset.examples), lambda count: None)
        StageRunner(job.build_plan(features.read_index()), DistributedContext(CPU), ignore_event).run()
        run(data, directory / name, recipe=recipe, store=store)
    return SimpleNamespace(data=data, store=store, recipes=recipes, old=directory / "old", new=directory / "new")


def read_visible_files(directory):
    """Return the content of each file that is not hidden, by relative path."""
    files = (file.relative_to(directory) for file in Path(directory).rglob("*") if file.is_file())
    return {
        str(file): (directory / file).read_bytes()
        for file in files
        if not any(part.startswith(".") for part in file.parts)
    }
