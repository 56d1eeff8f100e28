"""Times the all-reduce of a decode step's tensors, through shared memory and through gloo. Each rank has one core."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from cpu_ops._cli.timing.server import LOOPBACK_ONLY
from cpu_ops._ops.all_reduce import SharedAllReduce
from cpu_ops._runtime import machine

HIDDEN_SIZE, TOKENS, CALLS, ROUNDS = 4096, (1, 16, 64, 512), 50, 9


def _seconds(reduce: Callable[[torch.Tensor], object], x: torch.Tensor) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(CALLS):
        reduce(x)
    return (time.perf_counter() - start) / CALLS


def _be_rank(rank: int, ranks: int, store: str) -> None:
    os.environ.update(LOOPBACK_ONLY)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    # gloo's own threads have started by now, so they may run on any core.
    os.sched_setaffinity(0, [machine.cores(machine.allowed_cpus())[rank]])
    torch.set_num_threads(1)
    shared = SharedAllReduce(dist.group.WORLD)  # type: ignore[arg-type]
    for tokens in TOKENS:
        x = torch.zeros(tokens, HIDDEN_SIZE, dtype=torch.bfloat16)
        rounds = [(_seconds(shared, x), _seconds(dist.all_reduce, x)) for _ in range(ROUNDS)]
        ours, gloo = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
        if rank == 0:
            print(f"[{tokens}, {HIDDEN_SIZE}]: {ours:.1f} us, gloo {gloo:.0f} us, {gloo / ours:.1f} times as fast")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    ranks = parser.parse_args().ranks
    with tempfile.TemporaryDirectory() as folder:
        spawn(_be_rank, (ranks, f"{folder}/store"), ranks)


if __name__ == "__main__":
    main()
