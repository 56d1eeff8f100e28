"""Makes `vllm serve` fork its engine process, which then need not import torch and vLLM a second time."""

import os
import sys
from pathlib import Path

import psutil

from cpu_ops._runtime import forks

_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"

_parent: int | None = None  # The process that has asked for its engine to be forked.


def prefer_fork() -> None:
    """Overrides the "spawn" that vLLM sets on a CPU, unless the user has set a method.

    A program that uses vLLM as a library keeps "spawn", since it may have threads and locks that we know nothing of.
    """
    global _parent
    is_server = Path(sys.argv[0]).name == "vllm" and sys.argv[1:2] == ["serve"]
    # vLLM has by now overwritten the variable, but Linux still has the environment with which the process started.
    if is_server and sys.platform == "linux" and _METHOD not in psutil.Process().environ():
        os.environ[_METHOD] = "fork"
        _parent = _parent or os.getpid()


def adopt_threads() -> None:
    """In the forked engine, lets our ops use OpenMP directly. vLLM has ended OpenMP's threads before the fork."""
    if _parent == os.getppid():
        forks.trust_openmp()
