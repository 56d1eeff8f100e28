"""Times decode attention on one long request, and shows how much memory a decode and a prefill chunk add."""

import argparse
import functools

import psutil
import torch

import cpu_ops
from cpu_ops._cli.timing.roofline import claim_cores, cycling
from cpu_ops._cli.timing.rounds import medians, take_turns, timed

HEADS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE = 32, 8, 128, 128
LENGTHS = (13_000, 32_768, 65_536, 131_072)
ROUNDS = 21


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    claim_cores()
    blocks = 2 * max(LENGTHS) // BLOCK_SIZE
    cache = cpu_ops.allocate_kv_cache(blocks, BLOCK_SIZE, KV_HEADS, HEAD_SIZE, torch.bfloat16)
    cache.copy_(torch.randn(cache.shape[1:], dtype=cache.dtype))
    query = torch.randn(256, HEADS, HEAD_SIZE, dtype=cache.dtype)

    def attend(queries: int, length: int, table: torch.Tensor) -> None:
        cpu_ops.paged_attention(query[:queries], cache, table, torch.tensor([0, queries]), torch.tensor([length]))

    resident = psutil.Process().memory_info().rss
    for length in LENGTHS:
        # Cycle through requests that fill the cache, so that even a short one is read from memory.
        width = -(-length // BLOCK_SIZE)
        tables = torch.randperm(blocks, dtype=torch.int32)[: blocks // width * width].view(-1, 1, width)
        decode = timed(cycling(functools.partial(attend, 1, length), tables))
        seconds = medians(take_turns({"decode": decode}, ROUNDS)["decode"])["seconds"]
        attend(len(query), length, tables[0])
        added = (psutil.Process().memory_info().rss - resident) >> 20
        print(f"{length} tokens: {seconds * 1e3:.1f} ms, {seconds / length * 1e9:.0f} ns a token; {added} MiB added")


if __name__ == "__main__":
    main()
