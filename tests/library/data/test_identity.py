"""Images are identified by content, and results stored under stat fingerprints stay valid."""

import hashlib
import os
import shutil

import pytest

from captionry.config.sections import DataSettings
from captionry.data import digests, read_dataset
from captionry.features.store import FeatureStore
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.paths import Location
from captionry.storage.pruning import prune_store
from captionry.storage.result_cache import REGISTRY_KEY, ResultCache
from captionry_jobs.outputs.migration import migrate_output_key
from support.factories import SPEC, build_random_features
from support.layouts import encode_parquet, encode_tar, write_files

# Two are duplicates. The sizes differ, as those of compressed images do.
IMAGES = [b"a", b"bb", b"ccc", b"dddd", b"eeeee", b"eeeee"]
REPLACED_IMAGES = [b"a", b"XX", *IMAGES[2:]]
LAYOUTS = ["files", "tar", "parquet"]


def write_dataset(directory, images, layout="files"):
    """Write the files whose content differs, all with the same mtime."""
    files = {}
    for index, image in enumerate(images):
        files[f"{index}.jpg"] = image
        files[f"{index}.txt"] = b"a picture"
    if layout == "tar":
        files = {"data.tar": encode_tar(files)}
    elif layout == "parquet":
        rows = [{"image": image, "caption": "a picture"} for image in images]
        files = {"data.parquet": encode_parquet(rows, compression="none", write_statistics=False)}
    for name, content in files.items():
        if not (directory / name).exists() or (directory / name).read_bytes() != content:
            write_files(directory, {name: content})
            os.utime(directory / name, (1000, 1000))
    return directory


def read_fingerprints(directory, store=None):
    """Without `store`, return the stat fingerprints that the first release used."""
    return list(read_dataset(directory, DataSettings(), store=store).examples.iterate_column("fingerprint"))


def write_v1_features(directory, store):
    """Store features as the first release did, with an mtime between past and future changes to `directory`."""
    examples = read_dataset(directory, DataSettings()).examples
    fingerprints = list(examples.iterate_column("fingerprint"))
    features = FeatureStore(store, SPEC)
    features.write(fingerprints, list(examples.iterate_column("path")), build_random_features(len(examples)))
    (shard,) = (features.directory / name for name in features.directory.list_files())
    timestamp_file = directory.parent / "timestamp"
    timestamp_file.touch()
    while timestamp_file.stat().st_ctime_ns <= shard.get_stat().modified_ns:
        timestamp_file.touch()
    return fingerprints


def compute_digest(content):
    return hashlib.sha256(content).hexdigest()[:24]


@pytest.fixture
def store(tmp_path):
    return Location.from_uri(tmp_path / "store")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fingerprint_follows_content_at_equal_size_and_mtime(tmp_path, store, layout):
    data = write_dataset(tmp_path / "data", IMAGES, layout)
    stat_fingerprints = read_fingerprints(data)
    assert read_fingerprints(data, store) == list(map(compute_digest, IMAGES))
    write_dataset(data, REPLACED_IMAGES, layout)
    assert read_fingerprints(data) == stat_fingerprints
    assert read_fingerprints(data, store) == list(map(compute_digest, REPLACED_IMAGES))


def test_replaced_tar_is_indexed_again(tmp_path, store):
    data = write_dataset(tmp_path / "data", IMAGES, "tar")
    read_fingerprints(data, store)
    write_dataset(data, IMAGES[::-1], "tar")
    assert read_fingerprints(data, store) == list(map(compute_digest, IMAGES[::-1]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_second_read_uses_cached_digests(tmp_path, store, monkeypatch, layout):
    data = write_dataset(tmp_path / "data", IMAGES, layout)
    expected = read_fingerprints(data, store)
    monkeypatch.delattr(digests, "read_bytes")
    assert read_fingerprints(data, store) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("order", [("data", "copy"), ("copy", "data")], ids="-".join)
def test_v1_fingerprints_are_kept_for_original_and_copy(tmp_path, store, layout, order):
    expected = write_v1_features(write_dataset(tmp_path / "data", IMAGES, layout), store)
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    for name in order:
        examples = read_dataset(tmp_path / name, DataSettings(), store=store).examples
        assert list(examples.iterate_column("fingerprint")) == expected
        assert list(examples.iterate_column("digest")) == list(map(compute_digest, IMAGES))


@pytest.mark.parametrize("is_upgraded_first", [True, False])
def test_replaced_image_does_not_adopt_v1_fingerprint(tmp_path, store, is_upgraded_first):
    data = write_dataset(tmp_path / "data", IMAGES)
    expected = write_v1_features(data, store)
    if is_upgraded_first:
        assert read_fingerprints(data, store) == expected
    write_dataset(data, REPLACED_IMAGES)
    expected[1] = compute_digest(REPLACED_IMAGES[1])
    assert read_fingerprints(data, store) == expected
    for file in data.iterdir():
        file.chmod(0o600)
    assert read_fingerprints(data, store) == expected


def test_restored_dataset_keeps_v1_fingerprints_unless_v1_digest_differs(tmp_path, store):
    data = write_dataset(tmp_path / "data", IMAGES)
    expected = write_v1_features(data, store)
    ResultCache(store, "readings", compute_cache_key("digests", str(data))).write(
        {expected[1]: compute_digest(IMAGES[1])}
    )
    shutil.rmtree(data)
    write_dataset(data, REPLACED_IMAGES)
    expected[1] = compute_digest(REPLACED_IMAGES[1])
    assert read_fingerprints(data, store) == expected


def test_fixed_size_images_all_replaced_before_upgrade_are_detected(tmp_path, store):
    write_v1_features(write_dataset(tmp_path / "data", [b"a", b"b", b"c"]), store)
    replaced_images = [b"x", b"y", b"z"]
    data = write_dataset(tmp_path / "data", replaced_images)
    assert read_fingerprints(data, store) == list(map(compute_digest, replaced_images))


@pytest.mark.parametrize("change", ["none", "emptied store", "copied data", "replaced image"])
def test_v1_output_key_is_migrated_only_for_same_data(tmp_path, store, change):
    data = write_dataset(tmp_path / "data", IMAGES)
    write_v1_features(data, store)
    v1_key = read_dataset(data, DataSettings()).compute_fingerprint("train", "val", "test")
    files = [Location.from_uri(tmp_path / "out" / name) for name in (".run.json", "search.json")]
    for file in files:
        file.write_json({"key": v1_key, "trials": [1]})
    if change == "emptied store":
        store.delete_directory()
    elif change == "copied data":
        data = shutil.copytree(data, tmp_path / "copy")
    elif change == "replaced image":
        write_dataset(data, REPLACED_IMAGES)
    dataset = read_dataset(data, DataSettings(), store=store)

    def compute_key(column):
        return dataset.compute_fingerprint("train", "val", "test", column=column)

    key = migrate_output_key(tmp_path / "out", compute_key, dataset, store)
    assert key != v1_key
    expected = {"key": v1_key if change == "replaced image" else key, "trials": [1]}
    assert [file.read_json() for file in files] == [expected, expected]


def test_registry_is_pruned_only_with_all_features(tmp_path):
    registry = tmp_path / "readings" / REGISTRY_KEY / "a.parquet"
    features = tmp_path / "features" / ("0" * 24) / "a.parquet"
    for file in (registry, features):
        file.parent.mkdir(parents=True)
        file.touch()
    os.utime(registry, (0, 0))
    prune_store(tmp_path, include_finished=True, days=1)
    assert registry.exists()
    prune_store(tmp_path, include_finished=True, days=0)
    assert not registry.exists()
