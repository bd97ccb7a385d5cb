"""Samples of every stored format version. They are never regenerated, because every release must open them.

Commit 03c62c6 wrote v1/ and computed the literal keys below. v1/training/ was written in /tmp/captionry-v1 from
examples.json, whose literal fingerprints do not depend on any image file.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import torch

from captionry.bundle import Bundle
from captionry.data import Dataset, Example, ExampleTable
from captionry.decoding import decode
from captionry.features.store import FeatureStore
from captionry.inference.ensemble import Ensemble
from captionry.pipeline import preparation
from captionry.pipeline.runner import StageRunner
from captionry.recipe import load_recipe
from captionry.report.runs import list_runs
from captionry.search.settings import load_search
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.paths import Location
from captionry.storage.result_cache import ResultCache
from captionry.training.callbacks import ForwardingCallback, ValidationEvent
from captionry.training.distributed import DistributedContext
from captionry.training.stage import Stage
from captionry.utils.events import ignore_event
from captionry_jobs import run as run_module
from captionry_jobs.runtime.cluster import Cluster
from captionry_jobs.search import tune
from support.factories import CPU, SPEC

STORED = Path(__file__).parents[1] / "stored" / "v1"
TRAINING = STORED / "training"


@pytest.mark.parametrize("kind", ["transformer", "merge"])
def test_stored_bundle_and_features_reproduce_stored_captions(kind):
    bundle = Bundle.load(STORED / kind)
    expected = json.loads((STORED / "captions.json").read_text())[kind]
    index = FeatureStore(Location.from_uri(STORED), bundle.encoder).read_index()
    rows = index.build_reader(ExampleTable.from_rows(Example(name, name, [], fingerprint=name) for name in expected))
    token_ids = decode(
        bundle.generator, rows.read(range(len(rows))), bundle.recipe.decoding, bundle.recipe.text.max_length
    )
    assert [bundle.vocabulary.to_text(caption) for caption in token_ids.tolist()] == list(expected.values())


def test_stored_caption_cache_is_readable():
    captions = ResultCache(Location.from_uri(STORED), "captions", "0" * 24).find(pa.array(list("bca")))
    assert captions.to_pylist() == ["\u72ac", None, "a dog"]


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Make every command read the stored examples, in a working directory that is a copy of the samples."""
    shutil.copytree(TRAINING, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    examples = ExampleTable.from_rows(Example(**row) for row in json.loads((TRAINING / "examples.json").read_text()))
    stored_dataset = Dataset(Location.from_uri("store"), Location.from_uri("store"), "toy", examples, [], [])
    monkeypatch.setattr(preparation, "read_dataset", lambda *args, **kwargs: stored_dataset)
    monkeypatch.setattr(run_module, "resolve_encoder", lambda *args, **kwargs: SPEC)
    monkeypatch.setattr(Cluster, "connect", lambda *args, **kwargs: pytest.fail("A stored result was recomputed."))
    return stored_dataset


def prepare_run(directory, overrides=None):
    return run_module.Run.prepare(
        "data", None, load_recipe(f"{directory}/recipe.yaml", overrides), "store", ignore_event
    )


def build_plan(directory, overrides=None):
    return prepare_run(directory, overrides).build_plan(FeatureStore(Location.from_uri("store"), SPEC).read_index())


def read_files(directory):
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def caption_test_split(decoder, vocabulary, options, dataset):
    rows = FeatureStore(Location.from_uri("store"), SPEC).read_index().build_reader(dataset.split("test"))
    token_ids = decode(decoder, rows.read(range(len(rows))), options, options.max_length)
    return [vocabulary.to_text(caption) for caption in token_ids.tolist()]


@pytest.mark.parametrize(
    ("name", "rerank"), [("text-guided", False), ("text-guided", True), ("subwords", False), ("ensemble", False)]
)
def test_stored_bundle_gives_stored_captions(dataset, name, rerank):
    model = Ensemble.load(name)
    expected = json.loads(Path("test-captions.json").read_text())[f"{name}-rerank" if rerank else name]
    assert (
        caption_test_split(model.decoder, model.vocabulary, model.resolve_options({"rerank": rerank}), dataset)
        == expected
    )


def test_stored_text_guided_stages_give_stored_captions(dataset):
    plan = build_plan("text-guided")
    assert all(stage.is_done() for stage in (plan.phases | plan.auxiliary_stages).values())
    options = Ensemble.load("text-guided").resolve_options({})
    expected = json.loads(Path("test-captions.json").read_text())["text-guided"]
    assert caption_test_split(plan.load_generator("mle"), plan.vocabulary, options, dataset) == expected
    assert not plan.build_bundle(SPEC, {}).generator.guide.has_captions


@pytest.mark.parametrize("name", ["run", "search"])
def test_stored_output_directory_resumes_with_nothing_recomputed(dataset, name):
    stored_report = json.loads((TRAINING / name / "report.json").read_text())
    assert list_runs([name])[0].scores == stored_report["scores"]
    recipe = load_recipe("run/model/recipe.yaml")
    if name == "run":
        report = run_module.run("data", name, recipe=recipe, store="store")
    else:
        report = tune("data", name, search=load_search("search.yaml"), recipe=recipe, store="store")
        assert report["search"]["trials"] == stored_report["search"]["trials"]
    assert report["selected"] == stored_report["selected"]
    for split, scores in stored_report["scores"].items():
        assert report["scores"][split] == pytest.approx(scores)
    assert read_files(Path("store/stages")) == read_files(TRAINING / "store/stages")
    torch.testing.assert_close(
        Bundle.load(name).generator.state_dict(), Bundle.load(TRAINING / name).generator.state_dict(), rtol=0, atol=0
    )


def test_stored_checkpoint_resumes_to_uninterrupted_weights(dataset):
    """The checkpoint is from step 7 of 15, in the second of three epochs."""
    plan = build_plan("uninterrupted")
    stage = plan.phases["mle"]
    assert stage.key == "mle-840072c5aa583b9c56925d1b"
    events = []
    StageRunner(plan, DistributedContext(CPU), callback=ForwardingCallback(events.append)).train(["mle"])
    assert [event.epoch for event in events if isinstance(event, ValidationEvent)] == [2, 3]
    expected = Stage(Location.from_uri("uninterrupted"))
    assert stage.read_result()["best_epoch"] == expected.read_result()["best_epoch"] == 3
    torch.testing.assert_close(stage.load_weights(), expected.load_weights(), rtol=0, atol=1e-4)


def test_stored_image_digest_cache_is_readable():
    cache = ResultCache(
        Location.from_uri(TRAINING / "store"), "readings", compute_cache_key("digests", "/tmp/captionry-v1/images")
    )
    images = {file.name: file.read_bytes() for file in (TRAINING / "images").glob("*.bmp")}
    modified_ns = 10**18
    fingerprints = [
        compute_cache_key(f"/tmp/captionry-v1/images/{name}", len(image), modified_ns) for name, image in images.items()
    ]
    expected = [hashlib.sha256(image).hexdigest()[:24] for image in images.values()]
    assert len(expected) == 4
    assert cache.find(pa.array(fingerprints)).to_pylist() == expected


def test_stored_tar_index_locates_each_image():
    key = "8cf1f248fd80a4d6fc8db92c"
    (index,) = ResultCache(Location.from_uri(TRAINING / "store"), "readings", key).find(pa.array([key])).to_pylist()
    archive = (TRAINING / "tar/shard.tar").read_bytes()
    members = [
        (name, captions, archive[offset : offset + size]) for name, captions, _, _, offset, size in json.loads(index)
    ]
    assert members == [
        (f"shard.tar/{number}.bmp", [f"picture number {number}"], (TRAINING / f"images/{number}.bmp").read_bytes())
        for number in range(4)
    ]


@pytest.mark.parametrize(
    ("name", "overrides", "stage_keys", "prediction_keys"),
    [
        (
            "run/model",
            {},
            ["mle-c934e5d4195b2322e526b251", "discriminator-719952a3ec9265fbe21cf90e", "gan-0fa317ca08e1d8f177a32867"],
            [
                "720c179d15ddeef13952f2cd",
                "edb4c3028e39117cb514e981",
                "5e1f0dde89f7163fdbb82dae",
                "eb43c7fc135a1ff80aedc287",
                "ea6469dafd05e74e50349f45",
            ],
        ),
        (
            "ensemble",
            {},
            ["mle-c934e5d4195b2322e526b251", "mle-cb0663630e007e0f109b361c"],
            [
                "720c179d15ddeef13952f2cd",
                "edb4c3028e39117cb514e981",
                "4ab20a3694a58f0eaf40c905",
                "e941607628ebab718d67e6e6",
            ],
        ),
        (
            "text-guided",
            {"decoding.rerank": True},
            [
                "attributes-8d2b330cd673e302b36fde32",
                "mle-0a5d77059d241f2abecaa8aa",
                "sentences-da61ac855b1e29c567a61f6e",
                "index-e87bf3a7c2cd57352c33f68d",
            ],
            ["a9118f733c1ff8b946f5a4a4", "7307b9b08369a0b995b57e4b", "067882e88208fa1acd8cbb63"],
        ),
    ],
)
def test_stage_keys_are_unchanged(dataset, name, overrides, stage_keys, prediction_keys):
    plan = build_plan(name, overrides)
    assert [
        stage.key for member in plan.members for stage in (member.phases | member.auxiliary_stages).values()
    ] == stage_keys
    assert [prediction.stage.key for prediction in plan.list_predictions()] == [
        f"predictions-{key}" for key in prediction_keys
    ]


@pytest.mark.parametrize(
    ("name", "run_key", "caption_key"),
    [
        ("ensemble", "7d05e99a3791752d0a720fc3", "800979b9a3184f54ea3a3854"),
        ("subwords", "2c12310602749e53a3a1328d", "76dccc469f4529bf2cdb08ea"),
        ("text-guided", "4f056b3e73027dc2046bc06f", "a48deb92c6533c8ab7d03841"),
    ],
)
def test_run_and_caption_keys_are_unchanged(dataset, name, run_key, caption_key):
    assert prepare_run(name).compute_key("fingerprint") == run_key
    model = Ensemble.load(name)
    assert compute_cache_key(model.version, model.resolve_options({})) == caption_key


@pytest.mark.parametrize("name", ["run/model", "ensemble", "subwords"])
def test_saving_stored_bundle_adds_no_recipe_key(tmp_path, name):
    """Cached captions and the stages of fine-tuned models are keyed by the text of recipe.yaml."""
    bundle = Bundle.load(TRAINING / name)
    bundle.save(Location.from_uri(tmp_path))
    stored_text = (TRAINING / name / "recipe.yaml").read_text()
    # Loading turns the default 120 into a float.
    assert (tmp_path / "recipe.yaml").read_text() == stored_text.replace("seconds: 120\n", "seconds: 120.0\n")


def test_search_and_encoder_keys_are_unchanged(dataset):
    run_key = prepare_run("run/model").compute_key("fingerprint")
    search = load_search("search.yaml")
    ranges = {"gan.lambda": {"low": 0.05, "high": 0.8}, "gan.learning_rate": {"low": 5e-5, "high": 6e-4, "log": True}}
    with_ranges = load_search("search.yaml", {"space": ranges})
    assert run_key == "0db38d3d257ee67a81d3b506"
    assert compute_cache_key(run_key, search.get_key_fields(), search.sign) == "2ecc520d1ae4f14571d6dd74"
    assert compute_cache_key(run_key, with_ranges.get_key_fields(), 1) == "61b3ada013fb29e367260dac"
    assert Bundle.load("run").encoder.key == "84b69eb65cbfc58ac0510aa3"
