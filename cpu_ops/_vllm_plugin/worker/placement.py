"""Turns vLLM's settings into the CPUs and NUMA nodes that a worker runs on."""

import os
from dataclasses import dataclass, field

from vllm import envs
from vllm.config import ParallelConfig
from vllm.utils import cpu_resource_utils

from cpu_ops._runtime import machine, settings, threads
from cpu_ops._vllm_plugin import logger
from cpu_ops._vllm_plugin.refusal import Refusal

_SETTINGS = ("VLLM_CPU_OMP_THREADS_BIND", "VLLM_CPU_NUM_OF_RESERVED_CPU", "CPU_VISIBLE_MEMORY_NODES")


@dataclass(frozen=True)
class Placement:
    """The default leaves the threads where they are."""

    threads: int | None = None
    cpus: list[int] = field(default_factory=list)  # Those to pin the threads to.
    explicit: bool = False  # Whether the user's settings confine the threads to `cpus`, however many threads there are.


def choose(parallel: ParallelConfig) -> Placement:
    """Places a worker that runs in the engine's process. vLLM itself places those that have their own."""
    if parallel.distributed_executor_backend != "uni":
        return Placement()
    if settings.openmp_binds_threads():
        for name in filter(os.environ.get, _SETTINGS):
            logger.warning("%s does not place the threads, since a setting of OpenMP's such as OMP_PLACES does", name)
        return Placement()

    binding, reserved = envs.VLLM_CPU_OMP_THREADS_BIND, envs.VLLM_CPU_NUM_OF_RESERVED_CPU or 0
    if binding not in ("auto", "nobind"):  # As in vLLM, a list of CPUs overrides the other settings.
        cpus = cpu_resource_utils.parse_id_list(binding.split("|")[0])
        if not cpus:
            raise Refusal(f"VLLM_CPU_OMP_THREADS_BIND is {binding!r}, but cpu-ops takes auto, nobind or CPU numbers")
        return Placement(threads.count(cpus), cpus, explicit=True)

    allowed = machine.allowed_cpus()
    visible = _on_visible_nodes(allowed, parallel.assigned_physical_gpu_ids)
    cores = machine.cores(visible)
    if not 0 <= reserved < len(cores):
        raise Refusal(
            f"VLLM_CPU_NUM_OF_RESERVED_CPU is {reserved}, but cpu-ops has {len(cores)} cores and needs one of them"
        )
    cpus = cores[: len(cores) - reserved]
    if binding == "nobind":
        return Placement(threads.count(cpus))
    return Placement(threads.count(cpus), cpus, explicit=visible != allowed)


def _on_visible_nodes(cpus: list[int], assigned_nodes: list[int] | None) -> list[int]:
    """Keeps the CPUs on the nodes that CPU_VISIBLE_MEMORY_NODES or --device-ids names, if the user set either."""
    if assigned_nodes is None and not os.environ.get(cpu_resource_utils.DEVICE_CONTROL_ENV_VAR):
        return cpus
    nodes = cpu_resource_utils.get_visible_memory_node(assigned_nodes)
    visible = [cpu.id for cpu in cpu_resource_utils.get_allowed_cpu_list() if cpu.numa_node in nodes]
    if not visible:
        raise Refusal("cpu-ops may use no CPU on the NUMA nodes that CPU_VISIBLE_MEMORY_NODES or --device-ids names")
    return visible


def memory_nodes(cpus: list[int], assigned_nodes: list[int] | None) -> list[int]:
    """The NUMA nodes that a worker takes its memory from, if its threads run on `cpus`."""
    visible = cpu_resource_utils.get_visible_memory_node(assigned_nodes)
    spanned = {cpu.numa_node for cpu in cpu_resource_utils._get_cpu_list() if cpu.id in cpus}
    return [node for node in visible if node in spanned] or visible
