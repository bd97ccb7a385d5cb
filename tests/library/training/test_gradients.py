"""The all-reduce of gradients between real processes, through shared memory and through gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, multiprocessing

from captionry.training import gradients
from captionry.training.distributed import DistributedContext

WORLD_SIZE = 3


def run_worker(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{directory}/group", world_size=WORLD_SIZE, rank=rank)
    dist_context = DistributedContext.from_process_group(torch.device("cpu"))
    for subdirectory in ("shared", "missing"):
        gradients._SHARED_MEMORY_DIRECTORY = str(directory / subdirectory)
        weight = torch.nn.Parameter(torch.ones(2, 3))
        unused = torch.nn.Parameter(torch.ones(4))
        reducer = gradients.GradientReducer([unused, weight], dist_context)
        assert (reducer._shared_buffer is not None) == (subdirectory == "shared")
        for step in range(20):
            weight.grad = torch.arange(6.0).view(2, 3) * (rank + 1) + step
            reducer.all_reduce()
            assert torch.equal(weight.grad, torch.arange(6.0).view(2, 3) * 6 + WORLD_SIZE * step)
            assert unused.grad is None


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="requires posix_fallocate and /dev/shm")
def test_all_reduce_sums_gradients_and_deletes_shared_memory_file(tmp_path):
    (tmp_path / "shared").mkdir()
    subprocess.run([sys.executable, __file__, tmp_path], check=True, timeout=300)
    assert not list((tmp_path / "shared").iterdir())


if __name__ == "__main__":  # a new process has no threads yet, so it can fork safely
    multiprocessing.start_processes(run_worker, (Path(sys.argv[1]),), WORLD_SIZE, start_method="fork")
