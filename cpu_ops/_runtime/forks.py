"""Keeps the torch ops that we call from hanging in the child of a fork.

OpenMP's threads do not survive a fork, so a parallel torch op in the child waits for them for ever. Our C++ ops start
new threads there, but packing and unpacking also use a few of torch's.
"""

import contextlib
import os
from collections.abc import Iterator

import torch

from cpu_ops._runtime.library import ops

_has_forked = False


def _note_fork() -> None:
    global _has_forked
    _has_forked = True


os.register_at_fork(after_in_child=_note_fork)


def trust_openmp() -> None:
    """Drops both precautions, for a child whose parent ended OpenMP's threads before it forked."""
    global _has_forked
    _has_forked = False
    ops._trust_openmp()


def serial_after_fork() -> contextlib.AbstractContextManager[None]:
    """In the child of a fork, runs a block on the calling thread alone. Anywhere else it does nothing."""
    return _one_thread() if not torch.compiler.is_compiling() and _has_forked else contextlib.nullcontext()


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
