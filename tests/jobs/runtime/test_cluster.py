"""Jobs on a multi-node cluster without Captionry installed, with all data on S3."""

import json
import subprocess
import uuid
from types import SimpleNamespace

import pytest

from captionry.data.synthetic import draw_images, write_shapes
from captionry.storage.paths import Location
from captionry.utils.errors import CaptionryError
from captionry_jobs.cli.argv import build_argv
from captionry_jobs.cli.parser import build_parser
from captionry_jobs.runtime.cluster import Cluster
from support.clients import create_client
from support.commands import Command, captionry
from support.servers import BUCKET, RayCluster


@pytest.fixture(scope="module")
def cluster(s3):
    with RayCluster() as nodes:
        yield nodes.start()


@pytest.fixture(scope="module")
def bucket(s3):
    directory = Location.from_uri(f"{BUCKET}/{uuid.uuid4().hex}")
    write_shapes(directory / "data", {"train": 96, "val": 16, "test": 16})
    return directory


def submit_job(cluster, *argv, submit_flags=(), **command_options):
    return Command(
        "submit", "--address", cluster.dashboard, *submit_flags, "--", *argv, env=cluster.env, **command_options
    )


def run_jobs_command(cluster, *argv, **command_options):
    return captionry("jobs", *argv, "--address", cluster.dashboard, env=cluster.env, **command_options)


@pytest.fixture(scope="module")
def submitted_search(cluster, bucket, tmp_path_factory):
    """Two trials that start together. The space has an MLE key, but both need the same MLE stage.

    Such short trials may run on one node. With batches of 12, the best trial's decoding has a worker on each node.
    """
    directory = tmp_path_factory.mktemp("submitter")
    (directory / "base.yaml").write_text("extends: demo\nmle: {epochs: 12, batch_size: 12}")
    (directory / "custom.yaml").write_text("extends: base.yaml\ngan: {lambda: 0, epochs: 1}")
    (directory / "space.yaml").write_text("space: {mle.epochs: [12], gan.learning_rate: [1e-3]}")
    argv = ["tune", bucket / "data", "--out", bucket / "search", "--store", bucket / "store"]
    node_actors = set()

    def has_ended():
        for index, node in enumerate([cluster.head, *cluster.workers]):
            node_actors.update((index, title) for title in ("MapWorker", "RayTrainWorker") if node.named(title))
        return command.process.poll() is not None

    with submit_job(cluster, *argv, "--recipe", "custom.yaml", "--search", "space.yaml", cwd=directory) as command:
        command.wait_until(has_ended, pause=1)
        command.finish()
    return SimpleNamespace(
        log=command.stdout, node_actors=node_actors, report=(bucket / "search" / "report.json").read_json()
    )


@pytest.mark.slow
def test_submitted_search_ships_code_and_configs_and_trains_shared_stage_once(cluster, submitted_search):
    assert subprocess.run([cluster.python, "-c", "import captionry"], capture_output=True).returncode
    assert submitted_search.report["recipe"]["mle"]["batch_size"] == 12
    assert [trial["state"] for trial in submitted_search.report["search"]["trials"]] == ["finished"] * 2
    assert submitted_search.report["search"]["times_trained"] == {"mle": 1, "gan": 2}
    assert "Running 2 trials at a time" in submitted_search.log
    assert submitted_search.node_actors == {
        (node, title) for node in (1, 2) for title in ("MapWorker", "RayTrainWorker")
    }


@pytest.mark.slow
def test_model_is_served_from_s3_after_job_exits(cluster, bucket, submitted_search):
    job = submit_job(cluster, "serve", bucket / "search", "--port", 0).finish()
    with create_client(job.stdout) as client:
        responses = [(image, client.post("/caption", content=image.png).json()) for image in draw_images(20, "served")]
        captionry("serve", "--stop", "--address", cluster.address, env=cluster.env)
        assert client.get("/healthz").status_code == 404
    assert sum(image.is_described_by(response["caption"]) for image, response in responses) >= 8
    assert "(best of 2)" in captionry("runs", bucket / "search").stdout


@pytest.mark.slow
def test_submitted_evaluate_reproduces_predictions_of_search(cluster, bucket, submitted_search):
    output = bucket / "evaluated.json"
    argv = ["evaluate", bucket / "data", "--model", bucket / "search", "--store", bucket / "store", "--output", output]
    submit_job(cluster, *argv, "--no-meteor").finish()
    assert output.read_json() == (bucket / "search" / "predictions" / "test.json").read_json()


@pytest.mark.slow
def test_logs_and_results_contain_no_credentials(s3, cluster, bucket, submitted_search):
    secrets = [s3["AWS_SECRET_ACCESS_KEY"], s3["AWS_ACCESS_KEY_ID"], cluster.env["RAY_AUTH_TOKEN"]]
    logs = Location.from_uri(cluster.directory / "ray" / "session_latest" / "logs")
    texts = {
        name: (directory / name).read_bytes()
        for directory in (bucket / "search", logs)
        for name in directory.list_files()
    }
    texts |= {"log": submitted_search.log.encode(), "list": run_jobs_command(cluster, "list", "--json").stdout.encode()}
    assert {"model/bundle.json", "raylet.out"} < texts.keys()
    assert any(name.startswith("tensorboard/trial-1/gan/") for name in texts)
    assert [name for name, text in texts.items() if any(secret.encode() in text for secret in secrets)] == []


def test_detached_job_is_listed_and_stopped_and_failed_job_returns_exit_code(cluster, bucket):
    argv = ["run", bucket / "data", "--out", bucket / "long", "--store", bucket / "store", "--recipe", "demo"]
    job = submit_job(cluster, *argv, "--set", "mle.epochs=9999", submit_flags=["--detach"]).finish().stdout.strip()
    assert job in run_jobs_command(cluster, "list").stdout
    assert json.loads(run_jobs_command(cluster, "stop", job, "--json").stdout)["status"] == "stopped"
    run_jobs_command(cluster, "logs", job, "--follow", status=130)
    assert "There is no file or directory /no/such" in submit_job(cluster, "inspect", "/no/such").finish(1).stdout
    assert "There is no job" in run_jobs_command(cluster, "status", "nothing", status=1).stderr


def test_invalid_token_is_rejected(cluster):
    env = cluster.env | {"RAY_AUTH_TOKEN": "0" * 64}
    assert "token" in captionry("jobs", "list", "--address", cluster.dashboard, env=env, status=1).stderr


def test_connect_rejects_dashboard_address(cluster, monkeypatch):
    monkeypatch.setattr("captionry_jobs.runtime.cluster._CONNECT_TIMEOUT_SECONDS", 1)
    with pytest.raises(CaptionryError, match="needs the head's port"), Cluster(cluster.dashboard).connect():
        pass


def test_unshared_store_is_rejected_before_extraction(cluster, bucket, tmp_path):
    arguments = ["extract", bucket / "data", "--recipe", "demo", "--store", "/proc/self/cwd/store"]
    command = captionry(*arguments, "--address", cluster.address, env=cluster.env, cwd=tmp_path, status=1)
    assert "cannot see the store /proc/self/cwd/store" in command.stderr
    # The store resolves to each process's working directory, and a worker's is inside the cluster's directory.
    for directory in (tmp_path, cluster.directory):
        assert list(directory.glob("**/store/features/**/*.parquet")) == []


def test_submitted_argv_preserves_options_and_makes_paths_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    argv = ["evaluate", "my data", "--model", "a", "--model", "s3://b/c", "--no-meteor", "--no-rerank", "--seed", "0"]
    original = build_parser().parse_args(argv)
    reparsed = build_parser().parse_args(build_argv(original))
    paths = {"data": f"{tmp_path}/my data", "model": [f"{tmp_path}/a", "s3://b/c"], "parser": reparsed.parser}
    assert vars(reparsed) == vars(original) | paths
