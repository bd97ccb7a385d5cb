"""The server under load while it scales and is updated. These tests take minutes: `make slow`."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import yaml

from captionry_serve.settings import hash_api_key
from support.clients import Load, begin_upload, create_client, metric, replicas, run_server, wait_until
from support.commands import Command, captionry
from support.servers import RayCluster, free_ports

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def test_replicas_scale_from_zero_and_back_with_load(toy_models):
    options = ["--cpus", 1, "--min-replicas", 0, "--scale-down-seconds", 5]
    with run_server(toy_models.first, *options) as (command, client):
        assert client.get("/readyz").json() == {"replicas": 0}
        with Load(client, toy_models.photos, clients=1) as steady:
            steady.wait_for(20)
            assert metric(client, "replicas") == 1
            with Load(client, toy_models.photos, clients=48) as heavy:
                wait_until(lambda: metric(client, "replicas") == 2)
                heavy.wait_for(200)
            wait_until(lambda: metric(client, "replicas") == 1)
        wait_until(lambda: not replicas(command))
        assert client.get("/readyz").json() == {"replicas": 0}
    for load in (steady, heavy):
        load.assert_all_right(toy_models.captions)


def test_update_and_rollback_drop_no_request_and_reject_damaged_model(toy_models, tmp_path):
    damaged = shutil.copytree(toy_models.second, tmp_path / "copy")
    (damaged / "model" / "weights.safetensors").write_text("")
    with RayCluster() as cluster:
        cluster.start()
        (port,) = free_ports(1)

        def deploy_model(*arguments, status=0):
            options = ["--address", cluster.address, "--port", port, "--max-replicas", 1]
            return captionry("serve", *arguments, *options, env=cluster.env, status=status)

        with create_client(deploy_model(toy_models.first).stdout) as client, Load(client, toy_models.photos, 4) as load:
            for model in (toy_models.second, toy_models.first):
                deploy_model(model)
                assert client.get("/models").json()["models"][0]["name"] == model.name
            assert "damaged" in deploy_model(damaged, status=1).stderr
            assert (
                "does not hold the encoder" in deploy_model(toy_models.second, "--encoder", tmp_path, status=1).stderr
            )
            load.wait_for(20)
    load.assert_all_right(toy_models.captions)
    assert {response["model"] for *_, response in load.answers} == {"first", "second"}
    assert load.answers[-1][2]["model"] == "first"


def test_config_file_requires_api_key_on_public_host_and_supports_updates(toy_models, tmp_path):
    config = yaml.safe_load((ROOT / "configs" / "cluster" / "serve.yaml").read_text())
    api_key = "k" * 16
    (application,) = config["applications"]
    (port,) = free_ports(1)
    config["http_options"] = {"port": port}  # Serve's default host is 0.0.0.0
    packages = os.pathsep.join(str(ROOT / name) for name in ("platform", "serve", "configs"))
    application["runtime_env"] = {"env_vars": {"PYTHONPATH": packages}}
    with RayCluster() as cluster:
        cluster.start()

        def run_serve_cli(*arguments):
            program = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
            return Command(*arguments, "--address", cluster.dashboard, program=program, env=cluster.env).finish().stdout

        def deploy_model(model, **settings):
            application["args"] = {"models": {model.name: str(model)}, **settings}
            (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
            run_serve_cli("deploy", tmp_path / "serve.yaml")
            while True:
                status = yaml.safe_load(run_serve_cli("status"))["applications"]["captionry"]
                if status["status"] != "DEPLOYING":
                    return " ".join(yaml.safe_dump(status, width=10**6).split())
                time.sleep(2)

        assert "other machines can reach" in deploy_model(toy_models.first)
        assert "status: RUNNING" in deploy_model(toy_models.first, api_key_sha256=hash_api_key(api_key))
        with create_client(f"Serving at http://127.0.0.1:{port}") as client:
            assert client.get("/models").status_code == 401
            client.headers["authorization"] = f"Bearer {api_key}"
            with Load(client, toy_models.photos, 4) as load:
                assert "status: RUNNING" in deploy_model(toy_models.second, api_key_sha256=hash_api_key(api_key))
                assert "There is no model" in deploy_model(tmp_path, api_key_sha256=hash_api_key(api_key))
                load.wait_for(50)
    load.assert_all_right(toy_models.captions)
    assert load.answers[-1][2]["model"] == "second"


def test_stalled_uploads_time_out_and_excess_uploads_are_rejected(toy_models):
    with run_server(toy_models.first) as (_, client):
        stalled = [begin_upload(client, 90 * 2**20, 89 * 2**20) for _ in range(8)]
        assert client.post("/caption", content=toy_models.photos[0]).status_code == 200
        assert [connection.recv(12)[-3:] for connection in stalled] == [b"408"] * 3 + [b"503"] * 5
