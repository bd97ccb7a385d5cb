"""Lost nodes, killed drivers and a full disk. Run by `make faults`."""

import os
import shutil
import signal
import subprocess
import time
import uuid

import pytest
import torch
from pyarrow import parquet
from safetensors.torch import load_file

from captionry.data.synthetic import write_shapes
from captionry.storage.paths import Location
from support.commands import TIMEOUT_SECONDS, Command, captionry
from support.servers import BUCKET, RayCluster

pytestmark = pytest.mark.faults


def prepare_run_arguments(demo, directory):
    shutil.copytree(demo.store / "features", directory / "store" / "features")
    return ["run", demo.data, "--out", directory / "run", "--recipe", "demo", "--store", directory / "store"]


def assert_matches_uninterrupted_run(run, demo):
    weights = load_file(run / "model" / "weights.safetensors")
    expected_weights = load_file(demo.run / "model" / "weights.safetensors")
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


def test_submitted_run_survives_node_loss_in_extraction_and_training(s3):
    bucket = Location.from_uri(f"{BUCKET}/{uuid.uuid4().hex}")
    write_shapes(bucket / "data", {"train": 560, "val": 20, "test": 20})
    argv = ["run", bucket / "data", "--out", bucket / "run", "--store", bucket / "store", "--recipe", "demo"]
    argv += ["--set", "mle.epochs=3", "--set", "gan.epochs=0"]
    features = bucket / "store" / "features"
    with RayCluster() as cluster:
        first_node, second_node = cluster.start().workers
        with Command("submit", "--address", cluster.dashboard, "--", *argv, env=cluster.env) as job:
            job.wait_until(features.list_files)
            assert first_node.named("MapWorker")
            first_node.kill()
            job.wait_for("Starting again from what is stored")
            cluster.add_workers(1)
            job.wait_for("MLE epoch 1/")
            assert "training workers on 2 x 1 CPU" in job.stdout
            second_node.kill()
            log = job.finish().stdout
    assert "Resuming MLE" in log.partition("training workers on 1 x 1 CPU")[2]
    shards = (
        parquet.read_table((features / name).path, filesystem=features.filesystem) for name in features.list_files()
    )
    paths = [path for shard in shards for path in shard["path"]]
    assert len(paths) == len(set(paths)) == 600
    history = (bucket / "run" / "report.json").read_json()["phases"]["mle"]["history"]
    assert [row["epoch"] for row in history] == [1, 2, 3]


def test_run_resumes_after_sigkill_in_each_phase_and_during_checkpoint_write(demo, tmp_path):
    arguments = [*prepare_run_arguments(demo, tmp_path), "--set", "checkpoint_seconds=0.01"]

    def is_writing():
        return bool(list(tmp_path.glob("store/stages/mle-*/.*.partial")))

    with Command(*arguments) as command:
        command.wait_for("MLE epoch 2/")
        workers = command.named("RayTrainWorker")

        def suspend_during_write():
            """Suspend the workers, which write the checkpoints, and return whether a write is in progress."""
            if is_writing():
                for worker in workers:
                    worker.suspend()
                if is_writing():
                    return True
                for worker in workers:
                    worker.resume()
            return False

        command.wait_until(suspend_during_write, pause=0)
        for process in [command.process, *workers]:
            process.kill()
        command.finish(-signal.SIGKILL)
    for resumed_phase, awaited_text in [("MLE", "Discriminator epoch 1/"), ("Discriminator", "GAN/SCST epoch 1/")]:
        with Command(*arguments) as command:
            command.wait_for(awaited_text)
            assert f"Resuming {resumed_phase}" in command.stderr
            command.process.kill()
            command.finish(-signal.SIGKILL)
    with Command(*arguments) as command:
        command.wait_for("Starting Ray")
        assert "Another command" in captionry(*arguments, status=1).stderr
        assert "Resuming GAN/SCST" in command.finish().stderr
    assert_matches_uninterrupted_run(tmp_path / "run", demo)


def test_full_disk_fails_run_without_retry_and_keeps_checkpoint(demo, tmp_path):
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "none", tmp_path]).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    try:
        arguments = prepare_run_arguments(demo, tmp_path)
        with Command(*arguments) as command:
            command.wait_for("MLE epoch 2/")
            initial_workers = set(command.named("RayTrainWorker"))
            all_workers = set(initial_workers)

            def has_exited():
                all_workers.update(command.named("RayTrainWorker"))
                return command.process.poll() is not None

            with (tmp_path / "filler").open("wb") as filler:
                os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(tmp_path).free - 2**20)
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not has_exited():
                assert time.monotonic() < deadline, command.stderr
                time.sleep(0.1)
            assert "checkpoint.pt (No space left on device)" in command.finish(1).stderr.splitlines()[-1]
        assert initial_workers
        assert all_workers == initial_workers
        (tmp_path / "filler").unlink()
        assert "Resuming MLE" in captionry(*arguments).stderr
        assert_matches_uninterrupted_run(tmp_path / "run", demo)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
