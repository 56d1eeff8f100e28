"""Adds tensors up over the ranks of one machine, through shared memory and in the order of the ranks."""

import contextlib
import fcntl
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cpu_ops._runtime.library import fake, ops

# A rank has two slots. A tensor that is larger than one goes in several rounds.
_SLOT_BYTES = 1 << 18
_LONGEST_CACHE_LINE = 128


class SharedAllReduce:
    """Every rank of a process group builds one at the same time. They must all be on one machine.

    The memory is a file whose name is removed as soon as all ranks have mapped it. So the system frees it when the last
    of them ends, however that happens.
    """

    def __init__(self, group: "dist.ProcessGroup") -> None:
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        size = ranks * (_LONGEST_CACHE_LINE + 2 * _SLOT_BYTES)
        with contextlib.ExitStack() as named:
            paths = [""]
            if rank == 0:
                folder = "/dev/shm" if Path("/dev/shm").is_dir() else None
                created = named.enter_context(tempfile.NamedTemporaryFile(prefix="cpu-ops-", dir=folder))
                created.write(bytes(size))  # If there is no room, this fails now. A sparse file would crash us later.
                created.flush()
                paths = [created.name]
            dist.broadcast_object_list(paths, group=group, group_src=0)
            self._segment = torch.from_file(paths[0], shared=True, size=size, dtype=torch.uint8)
            self._file = Path(paths[0]).open("r+b")  # noqa: SIM115 (it stays open while this object lives)
            dist.barrier(group)
        # The lock tells the other ranks that this one is alive. It comes last, since closing any descriptor of a file
        # drops a process's locks on it.
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, rank)
        dist.barrier(group)
        self._member = torch.tensor([rank, ranks, self._file.fileno()], dtype=torch.int32)

    def __call__(self, x: Tensor) -> Tensor:
        """Returns the sum of every rank's x. Raises RuntimeError if a rank has died."""
        return ops._all_reduce.default(x, self._segment, self._member)


@fake("_all_reduce", returns_floats=False)
def _(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape)
