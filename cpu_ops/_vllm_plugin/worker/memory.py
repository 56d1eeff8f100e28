"""Reads how much memory a worker can still take, from Linux's /sys. `root` lets a test supply another machine's files.

vLLM's own reading counts a cgroup's page cache as used, though reading the checkpoint fills it and the kernel gives it
back on demand. It also sees only one NUMA node, and only the outermost cgroup.
"""

import math
import re
from pathlib import Path

import psutil

from cpu_ops._runtime import machine

_ROOT = Path("/")


def available(nodes: list[int], root: Path = _ROOT) -> int:
    """The bytes that are free or reclaimable on these NUMA nodes, within the limits of the process's cgroups."""
    return min([_on_nodes(nodes, root), *_cgroup_headrooms(root)])


def default_kv_cache_bytes(nodes: list[int], host_nodes: int, host_ranks: int, root: Path = _ROOT) -> int:
    """Half of this rank's share of the available memory.

    Args:
        nodes: The NUMA nodes that this rank runs on.
        host_nodes: How many nodes the server may use on this host. The ranks are taken to be spread evenly over them.
        host_ranks: How many ranks the server has on this host. They all share its cgroups.
    """
    ranks_on_nodes = min(host_ranks, math.ceil(host_ranks * len(nodes) / host_nodes))
    shares = [_on_nodes(nodes, root) // ranks_on_nodes, *(room // host_ranks for room in _cgroup_headrooms(root))]
    return min(shares) // 2


def _sum_fields(text: str, *names: str) -> int:
    """Adds up the named numbers of a file such as meminfo or memory.stat."""
    return sum(
        int(value) for name, value in re.findall(r"([\w()]+):?[ \t]+(\d+)(?: kB)?$", text, re.M) if name in names
    )


def _on_nodes(nodes: list[int], root: Path) -> int:
    meminfo = "\n".join(machine.read(root / f"sys/devices/system/node/node{node}/meminfo") for node in nodes)
    kib = _sum_fields(meminfo, "MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
    return kib << 10 or psutil.virtual_memory().available  # macOS and kernels without NUMA have no such files.


def _cgroup_headrooms(root: Path) -> list[int]:
    """Returns what is left under each limit. A cgroup that has `memory.current` is v2, and any other is v1."""
    headrooms = []
    for folder in machine.cgroup_folders("memory", root):
        stat = machine.read(folder / "memory.stat")
        if usage := machine.read(folder / "memory.current"):
            limits = ["memory.max", "memory.high"]
            reclaimable = _sum_fields(stat, "active_file", "inactive_file", "slab_reclaimable")
        else:
            usage, limits = machine.read(folder / "memory.usage_in_bytes"), ["memory.limit_in_bytes"]
            reclaimable = _sum_fields(stat, "total_active_file", "total_inactive_file")
        used = max(0, int(usage or 0) - reclaimable)
        texts = (machine.read(folder / name) for name in limits)
        headrooms += [max(0, int(limit) - used) for limit in texts if limit.isdigit()]
    return headrooms
