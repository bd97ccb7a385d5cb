"""The all-reduce of gradients, through shared memory or the process group."""

import contextlib
import os
import tempfile

import torch
from torch import Tensor, nn

from captionry.training.distributed import DistributedContext

_SHARED_MEMORY_DIRECTORY = "/dev/shm"


class GradientReducer:
    """Sums gradients over all workers in preallocated buffers, because page faults would cost more than the sum."""

    def __init__(self, parameters: list[nn.Parameter], dist_context: DistributedContext) -> None:
        self._parameters = parameters
        self._dist_context = dist_context
        sizes = [parameter.numel() for parameter in parameters]
        self._sum_buffer = parameters[0].new_empty(sum(sizes))
        self._gradient_views = [
            chunk.view_as(parameter) for chunk, parameter in zip(self._sum_buffer.split(sizes), parameters, strict=True)
        ]
        self._shared_buffer = None
        if dist_context.device.type == "cpu":
            self._shared_buffer = _allocate_shared_buffer(len(self._sum_buffer), dist_context)

    def all_reduce(self) -> None:
        """Replace each gradient with its sum over all workers. A gradient of None stays None."""
        gradients = [
            (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).flatten()
            for parameter in self._parameters
        ]
        if self._shared_buffer is None:
            torch.cat(gradients, out=self._sum_buffer)
            self._dist_context.all_reduce_sum(self._sum_buffer)
        else:
            torch.cat(gradients, out=self._shared_buffer[self._dist_context.rank])
            self._dist_context.barrier()
            torch.add(self._shared_buffer[0], self._shared_buffer[1], out=self._sum_buffer)
            for row in self._shared_buffer[2:]:
                self._sum_buffer += row
            self._dist_context.barrier()
        for parameter, view in zip(self._parameters, self._gradient_views, strict=True):
            if parameter.grad is not None:
                parameter.grad = view


def _allocate_shared_buffer(length: int, dist_context: DistributedContext) -> Tensor | None:
    """Return a float32 tensor [world_size, length] in shared memory, or None unless every worker can map it."""
    element_count = dist_context.world_size * length
    with contextlib.ExitStack() as exit_stack:
        local_paths = []
        if dist_context.is_main_process:
            with contextlib.suppress(OSError):
                file = exit_stack.enter_context(
                    tempfile.NamedTemporaryFile(dir=_SHARED_MEMORY_DIRECTORY, prefix="captionry-")
                )
                # Reserving the space fails early if /dev/shm is too small. A container may have only 64 MB.
                os.posix_fallocate(file.fileno(), 0, element_count * torch.float32.itemsize)
                local_paths.append(file.name)
        paths = dist_context.all_gather_list(local_paths)
        is_accessible = bool(paths) and os.access(paths[0], os.W_OK)
        if not all(dist_context.all_gather_list([is_accessible])):
            return None
        buffer = torch.from_file(paths[0], shared=True, size=element_count, dtype=torch.float32)
        dist_context.barrier()  # every worker maps the file before it is deleted
        return buffer.view(dist_context.world_size, length)
