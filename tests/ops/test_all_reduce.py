"""The all-reduce through shared memory, between real processes."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from cpu_ops._ops.all_reduce import SharedAllReduce
from cpu_ops._runtime.library import FLOAT_DTYPES, ops

RANKS = 3


def part_of(rank, size, dtype):
    return torch.randn(size, generator=torch.Generator().manual_seed(rank)).to(dtype)


def be_a_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    all_reduce = SharedAllReduce(dist.group.WORLD)
    assert not Path(all_reduce._file.name).exists()

    for dtype in FLOAT_DTYPES:
        for size in (0, 1, 961, 300_001):  # The last takes several rounds.
            parts = [part_of(i, size, dtype).float() for i in range(RANKS)]
            assert torch.equal(all_reduce(part_of(rank, size, dtype)), sum(parts).to(dtype))
    for step in range(500):  # A rank that is ahead must not overwrite what another has still to read.
        assert all_reduce(torch.full((4096,), float(step + rank))).eq(3 * step + 3).all()

    if rank == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"rank [01] of 3 has died"):  # Rank 0 may have seen this, and ended.
        all_reduce(torch.ones(5))


@pytest.mark.native
def test_ranks_add_in_their_order_leave_no_file_and_notice_a_death(tmp_path):
    torch.multiprocessing.spawn(be_a_rank, (tmp_path / "store",), RANKS)


@pytest.mark.parametrize(
    ("size", "member", "words"),
    [(4096, [2, 2, 0], "member names rank 2 of 2"), (256, [0, 2, 0], "segment has 256 bytes, too few for 2 ranks")],
)
def test_bad_arguments_are_refused(size, member, words):
    with pytest.raises(ValueError, match=words):
        ops._all_reduce(torch.ones(3), torch.zeros(size, dtype=torch.uint8), torch.tensor(member))
