import numpy as np
import pytest
import torch
from pyarrow import parquet

from captionry import CaptionryError
from captionry.data import Example, ExampleTable
from captionry.encoders.features import FeatureShape
from captionry.features import store as feature_store
from captionry.features.store import SHARD_ROWS, FeatureStore
from captionry.storage.paths import Location
from support.factories import SPEC, build_random_features


def build_examples(names):
    return ExampleTable.from_rows(Example(name, name, [], fingerprint=name) for name in names)


@pytest.fixture
def store(tmp_path):
    return FeatureStore(Location.from_uri(tmp_path), SPEC)


def test_rows_are_read_in_any_order_across_shards(store):
    shape = FeatureShape(768, 16, 768)
    all_names = []
    all_rows = []
    for shard_index, row_count in enumerate([SHARD_ROWS, 1, 7]):
        names = [f"{shard_index}-{row}" for row in range(row_count)]
        features = build_random_features(row_count, shape, seed=shard_index)
        store.write(names, names, features)
        all_names += names
        all_rows.append(features.to_flat())
    reader = store.read_index().build_reader(build_examples(all_names))
    order = np.random.default_rng(0).permutation(len(reader))
    assert torch.equal(reader.read(order).to_flat(), torch.cat(all_rows)[order])
    assert [example.image for example in store.read_index().select_missing(build_examples(["0-3", "new"]))] == ["new"]


def test_shard_is_standard_parquet(store):
    features = build_random_features(2)
    store.write(["a", "b"], ["a.jpg", "b.jpg"], features)
    row = parquet.read_table(store.directory.path).to_pylist()[1]
    assert row["path"] == "b.jpg"
    assert np.frombuffer(row["features"], "<f2").tolist() == features.to_flat()[1].tolist()


def test_damaged_shard_error_names_the_file(store):
    (store.directory / "bad.parquet").write_bytes(b"PAR1")
    with pytest.raises(CaptionryError, match=r"bad\.parquet is damaged"):
        store.read_index()


def test_newer_format_version_is_rejected(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(feature_store, "FORMAT_VERSION", 2)
        store.write(["a"], ["a"], build_random_features(1))
    with pytest.raises(CaptionryError, match="format version 2"):
        store.read_index()
