"""Failures to start a private Ray."""

import subprocess
import sys

import psutil
import pytest
import ray
from ray._private import services

from captionry.utils.errors import CaptionryError
from captionry_jobs.runtime.cluster import Cluster
from support.commands import Command


def test_startup_timeout_is_explained_and_kills_only_ray_processes(monkeypatch):
    existing_processes = set(psutil.Process().children(recursive=True))
    ray_processes = {}
    unrelated_processes = []

    def raise_timeout(*_):
        for process in set(psutil.Process().children()) - existing_processes:
            ray_processes[process.name()] = process
        unrelated_processes.append(subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE))
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr(services, "get_node", raise_timeout)
    with pytest.raises(CaptionryError, match=r"Ray did not start .*timed out"), Cluster("local").connect():
        pass
    (unrelated_process,) = unrelated_processes
    unrelated_process.communicate(b"\n")
    assert unrelated_process.returncode == 0
    assert {"gcs_server", "raylet"} <= ray_processes.keys()
    assert [name for name, process in ray_processes.items() if process.is_running()] == []
    assert not ray.is_initialized()


def test_unsupported_ray_version_is_rejected(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.610.0")
    with pytest.raises(CaptionryError, match=r"requires Ray .*; got 2\.610\.0"), Cluster("local").connect():
        pass
    assert not ray.is_initialized()


@pytest.mark.faults
def test_suspended_raylet_fails_command_without_traceback(toy_models):
    with Command("serve", toy_models.first, "--port", 0) as command:
        parent = psutil.Process(command.process.pid)

        def suspend_raylet():
            raylets = [child for child in parent.children() if child.name() == "raylet"]
            for raylet in raylets:
                raylet.suspend()
            return raylets

        command.wait_until(suspend_raylet, pause=0.001)
        command.finish(1)
    assert "Ray did not start" in command.stderr
