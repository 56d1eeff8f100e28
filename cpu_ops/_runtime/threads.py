"""Sizes and pins torch's thread pool, for the server and the benchmarks."""

import collections
import itertools
import os
from collections.abc import Callable

import torch

from cpu_ops._runtime import machine, settings
from cpu_ops._runtime.library import ops

_MAX_NODES = 32  # As in csrc/core/context.h.


def count(cpus: list[int]) -> int:
    """How many threads to run: `OMP_NUM_THREADS` if it is set, and otherwise one for each CPU, within the CPU quota."""
    return settings.threads() or min(len(cpus), machine.cpu_quota() or len(cpus))


def bind(cpus: list[int], *, explicit: bool = False) -> None:
    """Pins torch's threads to `cpus`, node by node, since the scheduler sometimes leaves two of them on one core.

    The calling thread is thread 0. It is moved to its CPU, but not left pinned there, because every thread and
    process that it starts later would inherit that one CPU. It tends to stay, as the other threads fill their cores.
    Nothing is done if the user has told OpenMP where to put its threads.

    Args:
        cpus: Where the threads should run.
        explicit: Whether the user chose `cpus`. If so, all threads stay inside the list, however many they are, and a
            CPU that cannot be used is an error. If not, threads are pinned only if they fill the list: with CPUs to
            spare, the machine is probably shared, and every process on it would pick the same first few.
    """
    threads = torch.get_num_threads()
    if not cpus or settings.openmp_binds_threads() or not (explicit or threads == len(cpus)):
        return
    before = machine.allowed_cpus()
    if explicit and not _confine(cpus):
        _confine(before)
        raise ValueError(f"cpu-ops cannot bind its threads to CPUs {cpus}; this process runs on CPUs {before}")
    by_cache, threads_per_l3 = by_l3_cache(list(itertools.islice(itertools.cycle(cpus), threads)))
    by_thread, nodes = by_numa_node(by_cache)
    ops._bind_threads(by_thread)
    ops._set_numa_nodes(nodes)
    ops._set_threads_per_l3(threads_per_l3)
    _confine(cpus if explicit else before)


def _in_equal_sets(cpus: list[int], set_of: Callable[[int], int]) -> tuple[list[int], int]:
    """Sorts CPUs by their set, and counts the sets. If those differ in size, the order stays and the count is 1."""
    sets = {cpu: set_of(cpu) for cpu in cpus}
    sizes = collections.Counter(sets[cpu] for cpu in cpus)
    return (sorted(cpus, key=sets.__getitem__), len(sizes)) if len(set(sizes.values())) == 1 else (cpus, 1)


def by_l3_cache(cpus: list[int]) -> tuple[list[int], int]:
    """Puts the CPUs of each L3 cache side by side, and returns how many each has."""
    ordered, caches = _in_equal_sets(cpus, machine.l3_cache)
    return ordered, len(cpus) // caches


def by_numa_node(cpus: list[int]) -> tuple[list[int], int]:
    """Puts the CPUs of each node side by side, as the kernels expect, and counts the nodes."""
    ordered, nodes = _in_equal_sets(cpus, machine.numa_node)
    return (ordered, nodes) if nodes <= _MAX_NODES else (cpus, 1)


def _confine(cpus: list[int]) -> bool:
    """Limits the calling thread to `cpus`, and returns whether it may use all of them."""
    try:
        os.sched_setaffinity(0, cpus)
    except (AttributeError, OSError):  # macOS has no affinity, and Linux refuses a list with no usable CPU.
        return False
    return set(machine.allowed_cpus()) == set(cpus)


def pool_cpus() -> list[int]:
    """The CPUs that torch's threads may run on, even if `OMP_PROC_BIND` has pinned the calling thread to one."""
    torch.zeros(torch.get_num_threads() << 16)  # This is large enough to run in parallel, which starts the threads.
    return machine.process_cpus()
