"""An S3 server and a Ray cluster of separate nodes, all on loopback."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest
from huggingface_hub import constants
from pyarrow import fs

from support.commands import Command

BUCKET = "s3://captions"
# The `ray` command. Its one switch for staying on loopback also forbids a second node, so that check sees it turned on.
_RAY = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def s3_server(directory):
    """SeaweedFS with one empty bucket. Yields the environment that reaches it."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    key = secrets.token_hex(8)
    secret = secrets.token_hex(16)
    identity = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = ["-ip=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=512"]
    options += [f"-{part}.localSocket={directory / part}.sock" for part in ("s3", "filer")]
    options += ["-volume.max=30", *(f"-{name}={port}" for name, port in ports.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    env = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret, "AWS_ENDPOINT_URL": endpoint}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": "us-east-1"}

    def make_bucket():
        with contextlib.suppress(OSError):
            client = fs.S3FileSystem(endpoint_override=endpoint, allow_bucket_creation=True)
            client.create_dir(BUCKET.removeprefix("s3://"))
            return True

    arguments = ["server", "-s3", f"-dir={directory}", f"-s3.config={directory / 's3.json'}", *options]
    with Command(*arguments, program=["weed"], cwd=directory) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        server.wait_until(make_bucket, pause=0.3)
        yield env


class RayCluster(contextlib.ExitStack):
    """A head without CPUs, and workers of one CPU each. Their Python has only Captionry's dependencies."""

    def __init__(self):
        super().__init__()
        self.directory = Path(
            self.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        )  # a socket's path must be short
        venv.create(self.directory / "venv", symlinks=True)
        self.python = self.directory / "venv" / "bin" / "python"
        # A directory named in a .pth file is searched, but its own .pth files, which install Captionry, are not read.
        packages = self.directory / "venv" / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}"
        (packages / "site-packages" / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        # With this file, and no address to report to, Ray asks no other host anything.
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_TMPDIR": str(self.directory),
            "HOME": str(self.directory),
            "HF_HOME": constants.HF_HOME,
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        self._ports = free_ports(4)
        self.address = f"127.0.0.1:{self._ports[0]}"
        self.dashboard = f"http://127.0.0.1:{self._ports[1]}"
        self.workers = []

    def start(self, workers=2, gpus=0):
        port, dashboard, client, agent = self._ports
        ports = [f"--port={port}", f"--dashboard-port={dashboard}", f"--ray-client-server-port={client}"]
        self.head = self._node("--head", "--num-cpus=0", *ports, f"--dashboard-agent-listen-port={agent}")
        self.head.wait_for("Ray runtime started")
        self.add_workers(workers, gpus)
        return self

    def add_workers(self, count, gpus=0):
        options = [f"--address={self.address}", "--num-cpus=1", f"--num-gpus={gpus}"]
        for port in free_ports(count):  # one by one, or they would choose the same names for their sockets
            self.workers.append(self._node(*options, f"--dashboard-agent-listen-port={port}"))
            self.workers[-1].wait_for("Ray runtime started")

    def _node(self, *options):
        """Each has a separate working directory, so a path below /proc/self/cwd is one that they do not share."""
        common = ["--block", "--node-ip-address=127.0.0.1", "--object-store-memory=200000000"]
        common += ["--min-worker-port=0", "--max-worker-port=0"]
        path = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        env = self.env | {"PATH": path, "PYTHONPATH": "", "PYTHONUNBUFFERED": "1"}
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # for the nodes only: a command must find them without it
        program = [self.python, "-c", _RAY]
        cwd = tempfile.mkdtemp(dir=self.directory)
        return self.enter_context(Command("start", *common, *options, program=program, env=env, cwd=cwd))
