"""Makes the `vllm` command fork its engine's process, which then need not import torch and vLLM a second time.

On a CPU vLLM sets "spawn", over whatever the user has set. A program that uses vLLM as a library keeps that, since it
may have threads and locks that we know nothing of.
Way out: CpuPlatform leaves the method alone for a lone worker.
"""

import os
import sys

from cpu_ops._runtime import forks

_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"

_command: int | None = None  # The process of the `vllm` command, unless its user has chosen a method.


def allow() -> None:
    """Called in the `vllm` command."""
    import psutil

    global _command
    # vLLM has by now set the variable, but Linux still has the environment with which the process started.
    if sys.platform == "linux" and _METHOD not in psutil.Process().environ():
        _command = os.getpid()


def prefer() -> None:
    """Called for a lone worker, after vLLM's defaults."""
    if _command:
        os.environ[_METHOD] = "fork"


def adopt_threads() -> None:
    """In the forked engine, lets our ops use OpenMP directly. vLLM has ended OpenMP's threads before the fork."""
    if _command == os.getppid():
        forks.trust_openmp()
