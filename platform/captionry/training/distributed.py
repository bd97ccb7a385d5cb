"""The rank of a data-parallel worker, and its collective operations."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class DistributedContext:
    """With a `world_size` of 1, the collective operations need no process group."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_process_group(cls, device: torch.device) -> "DistributedContext":
        if not distributed.is_initialized():
            return cls(device)
        return cls(device, distributed.get_rank(), distributed.get_world_size())

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def get_local_slice(self, count: int) -> slice:
        """Return this worker's slice of `count` items. The slices of all workers partition the items in rank order."""
        return slice(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def all_reduce_sum(self, tensor: Tensor) -> None:
        """Replace `tensor` in place with its sum over all workers."""
        if self.world_size > 1:
            distributed.all_reduce(tensor)

    def all_gather_list[T](self, items: list[T]) -> list[T]:
        """Return the concatenation of every worker's `items`, in rank order."""
        if self.world_size == 1:
            return items
        items_by_rank: list[list[T]] = [[] for _ in range(self.world_size)]
        distributed.all_gather_object(items_by_rank, items)
        return list(itertools.chain.from_iterable(items_by_rank))

    def broadcast_from_main[T](self, compute_value: Callable[[], T]) -> T:
        """Call `compute_value` on the main process, and return its result on every worker.

        Workers that read the store independently could disagree while another command writes to it.
        """
        return self.all_gather_list([compute_value()] if self.is_main_process else [])[0]

    def barrier(self) -> None:
        if self.world_size > 1:
            distributed.barrier()
