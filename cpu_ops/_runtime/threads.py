"""Sizing and placing torch's thread pool, for programs that have the machine to themselves."""

import torch

from cpu_ops._runtime import machine as _machine
from cpu_ops._runtime import settings as _settings
from cpu_ops._runtime.library import ops


def count(cpus: list[int]) -> int:
    """A thread for each of `cpus`, within the CPU quota, unless the user has said otherwise."""
    return _settings.threads() or min(len(cpus), _machine.cpu_quota() or len(cpus))


def bind(cpus: list[int]) -> None:
    """Pins each of torch's threads to one of `cpus`. Left alone, two of them sometimes share a core.

    With CPUs to spare the process is probably not alone, and every neighbour would pick the same ones.
    """
    if torch.get_num_threads() == len(cpus) and not _settings.openmp_binds_threads():
        ops._bind_threads(cpus)
