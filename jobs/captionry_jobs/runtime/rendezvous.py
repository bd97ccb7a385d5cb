"""Process group initialization for training workers: NCCL on GPUs, and gloo on CPUs."""

import tempfile
from typing import Any

from ray.train.backend import Backend
from ray.train.torch import TorchConfig
from torch import distributed

from captionry_jobs.runtime import ray_internals
from captionry_jobs.runtime.cluster import is_private


def build_torch_config(world_size: int) -> TorchConfig:
    """Use a file store where possible: PyTorch's TCP store has no authentication and listens on every address."""
    return _FileStoreConfig() if world_size == 1 or is_private() else _TcpStoreConfig()


class _FileStoreConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _FileStoreBackend


class _TcpStoreConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return ray_internals.create_tcp_backend_class()


class _FileStoreBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        world_size = len(worker_group)
        if world_size == 1:
            return
        self._directory = tempfile.TemporaryDirectory()  # lives as long as the worker group
        init_method = f"file://{self._directory.name}/group"
        backend = ray_internals.select_distributed_backend(worker_group)

        def init_process_group(rank: int) -> None:
            distributed.init_process_group(backend, init_method, world_size=world_size, rank=rank)

        ray_internals.call_on_each_rank(worker_group, init_process_group)
