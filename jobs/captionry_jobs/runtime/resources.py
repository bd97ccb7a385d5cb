"""Allocation of the cluster's CPUs and GPUs. Infeasible requests raise here, since Ray would wait for them forever."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from captionry.utils.errors import CaptionryError
from captionry_jobs.runtime.ray_internals import list_autoscaler_node_groups

# One thread per actor is fastest, but each actor holds a copy of the encoder.
_MAX_ENCODERS_PER_NODE = 8
_MIN_IMAGES_PER_ENCODER = 64
_MIN_IMAGES_PER_NEW_NODE = 100_000  # a node takes minutes to start
# Single-threaded workers are faster than one multi-threaded worker, until gradient exchange dominates a step.
_MIN_IMAGES_PER_WORKER = 8
_MAX_CPUS_PER_MODEL = 8  # for a process that has a GPU, a serving replica, or a single task
_MAX_NODES_PER_GROUP = 1000
_RESOURCE_UNITS = 10_000  # Ray's resource quantities are multiples of 1/10,000


class Node(NamedTuple):
    cpus: int
    gpus: int

    @classmethod
    def from_resources(cls, resources: Mapping[str, float]) -> Node:
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


class Placement(NamedTuple):
    """A number of processes, and the CPUs and GPUs of each."""

    processes: int
    cpus: int
    gpus: float

    @property
    def threads(self) -> int:
        return max(1, self.cpus)

    def __str__(self) -> str:
        return f"{self.processes} x {self.cpus} CPU" + (f" + {self.gpus:g} GPU" if self.gpus else "")


@dataclass(frozen=True)
class Resources:
    """A cluster's nodes. A device is a GPU if any current or autoscaled node has one, and otherwise a CPU."""

    nodes: list[Node]
    autoscaler_nodes: list[Node] = field(default_factory=list)  # the cluster at its maximum size

    @classmethod
    def from_cluster(cls) -> Resources:
        import ray

        autoscaler_nodes = []
        for resources, max_count in list_autoscaler_node_groups():
            node_count = _MAX_NODES_PER_GROUP if max_count < 0 else min(max_count, _MAX_NODES_PER_GROUP)
            autoscaler_nodes += [Node.from_resources(resources)] * node_count
        live_nodes = [Node.from_resources(node["Resources"]) for node in ray.nodes() if node["Alive"]]
        return cls(live_nodes, autoscaler_nodes)

    def plan_extraction(self, image_count: int) -> Placement:
        """Place one actor per GPU, or actors on all CPUs. The actors do their I/O, so no CPU is left for Ray Data."""
        scaled_nodes = self._get_max_nodes()[: image_count // _MIN_IMAGES_PER_NEW_NODE]
        nodes = max(self._get_live_nodes(), scaled_nodes, key=self._count_devices)
        max_actors = math.ceil(image_count / _MIN_IMAGES_PER_ENCODER)
        if self._has_gpus:
            return self._allocate_workers(min(max_actors, self._count_devices(nodes)))
        cpu_counts = [node.cpus for node in nodes]
        max_actors_per_node = min(max_actors, _MAX_ENCODERS_PER_NODE)
        cpus_per_actor = min(*cpu_counts, math.ceil(max(cpu_counts) / max_actors_per_node))
        capacity = sum(cpu_count // cpus_per_actor for cpu_count in cpu_counts)
        return Placement(min(max_actors, capacity), cpus_per_actor, 0)

    def plan_training(self, worker_count: int | None, min_batch_size: int) -> Placement:
        """Place `worker_count` training workers, or by default one per device, as far as the batches allow."""
        max_workers = min_batch_size if self._has_gpus else math.ceil(min_batch_size / _MIN_IMAGES_PER_WORKER)
        return self._allocate_workers(worker_count or min(self._count_devices(self._get_live_nodes()), max_workers))

    def plan_single_task(self) -> Placement:
        """Place one process. Its CPUs are capped, so that it does not have to wait for a whole node to be idle."""
        placement = self._allocate_workers(1)
        return placement._replace(cpus=min(placement.cpus, _MAX_CPUS_PER_MODEL))

    def plan_trials(self, workers_per_trial: int, max_trials: int, trials_per_gpu: int) -> tuple[int, Placement]:
        """Return the number of concurrent trials, at most `max_trials`, and the placement of each trial's workers."""
        self._require_capacity(workers_per_trial)
        trials_per_device = trials_per_gpu if self._has_gpus else 1
        if trials_per_device > 1 and workers_per_trial > 1:
            raise CaptionryError(
                f"trials_per_gpu={trials_per_gpu} requires workers=1; got workers={workers_per_trial}. "
                "Set workers or trials_per_gpu to 1."
            )
        capacity = self._count_devices(self._get_max_nodes()) * trials_per_device // workers_per_trial
        concurrency = min(max_trials, capacity)
        per_device = self._allocate_workers(math.ceil(concurrency * workers_per_trial / trials_per_device))
        cpus = per_device.cpus // trials_per_device
        gpus = per_device.gpus * _RESOURCE_UNITS // trials_per_device / _RESOURCE_UNITS
        return concurrency, Placement(workers_per_trial, cpus, gpus)

    def plan_serving(self, cpus: float | None, gpus: float | None) -> tuple[int, float, float]:
        """Return how many replicas fit, and the CPUs and GPUs of each: by default a GPU, and up to eight CPUs."""
        if gpus is None:
            gpus = float(self._has_gpus)
        if gpus:
            nodes = [node for node in self._get_max_nodes() if node.cpus]
            replica_limits: list[float] = [node.gpus * int(1 / gpus) for node in nodes]
            cpu_limits = [node.cpus / limit for node, limit in zip(nodes, replica_limits, strict=True) if limit]
        else:
            nodes = [node for node in max(self.nodes, self.autoscaler_nodes, key=_count_cpus) if node.cpus]
            replica_limits = [math.inf] * len(nodes)
            cpu_limits = [node.cpus for node in nodes]
        if cpus is None:
            max_cpus = min([_MAX_CPUS_PER_MODEL, *cpu_limits])
            cpus = math.floor(max_cpus) if max_cpus >= 1 else math.floor(max_cpus * 100) / 100
        capacity = int(sum(min(node.cpus // cpus, limit) for node, limit in zip(nodes, replica_limits, strict=True)))
        if not capacity:
            raise CaptionryError(f"No node has room for a replica of {cpus:g} CPU and {gpus:g} GPU. Request fewer.")
        return capacity, cpus, gpus

    @functools.cached_property
    def _has_gpus(self) -> bool:
        return any(node.gpus for node in self.nodes + self.autoscaler_nodes)

    def _count_devices(self, nodes: list[Node]) -> int:
        return sum(node.gpus if self._has_gpus else node.cpus for node in nodes)

    def _select_nodes_with_devices(self, nodes: list[Node]) -> list[Node]:
        return [node for node in nodes if self._count_devices([node])]

    def _get_max_nodes(self) -> list[Node]:
        """Return the nodes with devices when the cluster is at its maximum size."""
        nodes = self._select_nodes_with_devices(max(self.nodes, self.autoscaler_nodes, key=self._count_devices))
        if not nodes:
            raise CaptionryError("Ray has no CPU to work on. Add a node with one, or allow this machine a whole CPU.")
        return nodes

    def _get_live_nodes(self) -> list[Node]:
        """Return the live nodes with devices. If the cluster has scaled to zero, return the first node to start."""
        return self._select_nodes_with_devices(self.nodes) or self._get_max_nodes()[:1]

    def _require_capacity(self, worker_count: int) -> None:
        device_count = self._count_devices(self._get_max_nodes())
        if worker_count > device_count:
            device_type = "GPU" if self._has_gpus else "CPU"
            verb = "can grow to" if self.autoscaler_nodes else "has"
            raise CaptionryError(
                f"workers={worker_count} needs {worker_count} {device_type}s, but Ray {verb} {device_count}. "
                f"Use --set workers={device_count} or fewer, or a larger cluster."
            )

    def _allocate_workers(self, worker_count: int) -> Placement:
        """Place `worker_count` workers with as many CPUs each as fit."""
        self._require_capacity(worker_count)
        fits_live_nodes = worker_count <= self._count_devices(self._get_live_nodes())
        nodes = self._get_live_nodes() if fits_live_nodes else self._get_max_nodes()
        if self._has_gpus:
            return Placement(worker_count, min(_MAX_CPUS_PER_MODEL, *(node.cpus // node.gpus for node in nodes)), 1)
        if not fits_live_nodes:
            return Placement(worker_count, 1, 0)
        candidates = range(1, max(node.cpus for node in nodes) + 1)
        cpus_per_worker = max(cpus for cpus in candidates if sum(node.cpus // cpus for node in nodes) >= worker_count)
        return Placement(worker_count, cpus_per_worker, 0)


def _count_cpus(nodes: list[Node]) -> int:
    return sum(node.cpus for node in nodes)
