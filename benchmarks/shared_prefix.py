"""Times decode attention for a batch of requests that share a prefix, beside the same batch with nothing shared."""

import argparse
import functools
import statistics

import torch

import cpu_ops
from cpu_ops._cli.timing.roofline import claim_cores, cycling
from cpu_ops._cli.timing.rounds import take_turns, timed

REQUESTS, PREFIX, SUFFIX = 16, 4096, 128
KV_HEADS, HEAD_SIZE, BLOCK_SIZE = 8, 128, 128
GQA_RATIOS = (1, 2, 4, 8)
WIDTH = (PREFIX + SUFFIX) // BLOCK_SIZE
COPIES = 8  # As the layers of a model do, each call takes other blocks than the one before, and so reads from memory.
ROUNDS = 15


def block_tables(shared: slice) -> torch.Tensor:
    """Returns COPIES block tables, in each of which all requests have the same blocks in the `shared` columns."""
    tables = torch.arange(COPIES * REQUESTS * WIDTH, dtype=torch.int32).view(COPIES, REQUESTS, WIDTH)
    tables[:, 1:, shared] = tables[:, :1, shared]
    return tables


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    claim_cores()
    cache = cpu_ops.allocate_kv_cache(COPIES * REQUESTS * WIDTH, BLOCK_SIZE, KV_HEADS, HEAD_SIZE, torch.bfloat16)
    cache.copy_(torch.randn(cache.shape[1:], dtype=cache.dtype))
    starts, lengths = torch.arange(REQUESTS + 1), torch.full([REQUESTS], PREFIX + SUFFIX)
    batches = {
        "shared": block_tables(slice(0, PREFIX // BLOCK_SIZE)),
        # A first block of its own keeps each request out of a stack, though the CPU's caches can still serve the rest.
        "unstacked": block_tables(slice(1, PREFIX // BLOCK_SIZE)),
        "separate": block_tables(slice(0, 0)),
    }

    def attend(query: torch.Tensor, table: torch.Tensor) -> None:
        cpu_ops.paged_attention(query, cache, table, starts, lengths)

    for ratio in GQA_RATIOS:
        query = torch.randn(REQUESTS, KV_HEADS * ratio, HEAD_SIZE, dtype=cache.dtype)
        calls = {name: timed(cycling(functools.partial(attend, query), tables)) for name, tables in batches.items()}
        seconds = {name: samples["seconds"] for name, samples in take_turns(calls, ROUNDS).items()}
        shared = seconds.pop("shared")
        shares = (
            f"{statistics.median(ours / theirs for ours, theirs in zip(shared, others, strict=True)):.2f} of {name}"
            for name, others in seconds.items()
        )
        print(f"GQA ratio {ratio}: {statistics.median(shared) * 1e3:.1f} ms; {', '.join(shares)}")


if __name__ == "__main__":
    main()
