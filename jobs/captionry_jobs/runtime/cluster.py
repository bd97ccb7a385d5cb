"""Connecting to Ray: an existing cluster, or a private local instance that lives as long as the job."""

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import get_first_line
from captionry_jobs.runtime import processes, ray_internals
from captionry_jobs.runtime.overrides import override_environment

logger = logging.getLogger(__name__)

# Features and checkpoints go through Captionry's store, so Ray's default of 30% of the memory would be unused.
_PRIVATE_OBJECT_STORE_BYTES = 2**30
_CONNECT_TIMEOUT_SECONDS = 10
_PACKAGES = ("captionry", "captionry_jobs", "captionry_serve")


@dataclass(frozen=True)
class Cluster:
    """The Ray instance to use. Without `address` or `RAY_ADDRESS`, a job starts a private one."""

    address: str | None = None
    log_file: Path | None = None  # receives standard output and error while Ray runs; else Ray logs to standard error

    @property
    def target(self) -> str:
        """The address to connect to. "local" starts a private Ray."""
        return self.address or os.environ.get("RAY_ADDRESS") or "local"

    @contextlib.contextmanager
    def connect(self) -> Iterator[None]:
        """Connect to Ray inside the block. An existing connection is reused and left open."""
        import ray

        ray_internals.require_supported_version()
        if ray.is_initialized():
            yield
            return
        address = self.target
        is_local = address == "local"
        logger.info("Starting Ray" if is_local else f"Connecting to Ray at {address}")
        with contextlib.ExitStack() as stack:
            # Ray prints its workers' logs to standard output, which is reserved for results.
            if self.log_file:
                stack.enter_context(processes.redirect_output(self.log_file))
            else:
                stack.enter_context(contextlib.redirect_stdout(sys.stderr))
            options: dict[str, Any] = {}
            if is_local:
                stack.enter_context(override_environment(_build_local_environment()))
                stack.enter_context(ray_internals.isolate_local_ray())
                options = {"include_dashboard": False, "object_store_memory": _PRIVATE_OBJECT_STORE_BYTES}
            elif not ray_internals.is_submitted_job():  # a submitted job already has this runtime environment
                options = {"runtime_env": build_runtime_env()}
            stack.callback(processes.shut_down_ray)
            try:
                stack.enter_context(_probe_address(address))
                with processes.preserve_signal_handlers(defer_sigint=is_local), processes.kill_ray_processes_on_error():
                    ray.init(address, **options)
            except Exception as error:  # Ray raises a plain Exception or a RuntimeError on a startup timeout
                raise CaptionryError(_describe_connection_error(address, error)) from error
            stack.enter_context(processes.run_watchdog())
            yield

    @contextlib.contextmanager
    def on_demand(self) -> Iterator[Callable[[], None]]:
        """Yield a function that connects for the rest of the block, so Ray starts at most once, and only if needed."""
        with contextlib.ExitStack() as stack:
            yield lambda: stack.enter_context(self.connect())


def is_private() -> bool:
    """Return whether the connected Ray is a single node on loopback, like one that `Cluster.connect` starts."""
    import ray

    node_ids = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    return node_ids == [ray.get_runtime_context().get_node_id()] and ray.util.get_node_ip_address() == "127.0.0.1"


def build_runtime_env(configs_directory: Path | None = None) -> dict[str, Any]:
    """Return a runtime environment that ships Captionry to nodes that have only its dependencies."""
    directories = [*map(resources.files, _PACKAGES), configs_directory or resources.files("captionry_configs")]
    return {"py_modules": list(map(str, directories)), "excludes": ["__pycache__"]}


def _build_local_environment() -> dict[str, str]:
    return {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # By default PyTorch's idle threads spin for long, which is many times slower if a core has other work.
        "GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "2000"),
        "RAY_TMPDIR": os.environ.get("RAY_TMPDIR", "/tmp"),  # TMPDIR may exceed the length limit of a socket path
    }


def _describe_connection_error(address: str, error: Exception) -> str:
    if address == "local":
        return (
            f"Ray did not start ({get_first_line(error)}). Check that this machine has free CPU and memory, "
            "and repeat the command. --verbose shows Ray's log."
        )
    return f"Cannot reach Ray at '{address}' ({error}). Check the address and the token."


@contextlib.contextmanager
def _probe_address(address: str) -> Iterator[None]:
    """Raise `OSError` if `address` is unreachable. `ray.init` would retry silently for minutes and ignore Ctrl-C."""
    if address == "auto":
        address = ray_internals.resolve_auto_address()
    url = urlsplit(address if "://" in address else f"//{address}")
    with contextlib.ExitStack() as stack:
        if url.hostname and url.port:
            socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS).close()
            _check_grpc_endpoint(url.netloc)
            try:
                external_host = ray_internals.resolve_external_host(url.hostname)
                socket.create_connection((external_host, url.port), _CONNECT_TIMEOUT_SECONDS).close()
            except OSError:  # the head listens on loopback only
                stack.enter_context(ray_internals.use_loopback_address())
        yield


def _check_grpc_endpoint(address: str) -> None:
    import grpc

    with ray_internals.open_grpc_channel(address) as channel:
        try:
            grpc.channel_ready_future(channel).result(_CONNECT_TIMEOUT_SECONDS)
        except grpc.FutureTimeoutError:
            raise ConnectionError("this needs the head's port, usually 6379; only jobs go to the dashboard") from None
