"""Times the Triton provider beside the native kernels and PyTorch, by the method of `cpu-ops bench`.

It needs Triton-CPU, and prints GFLOP/s.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import cpu_ops
from cpu_ops._cli.output import print_table
from cpu_ops._cli.timing.cases import BLOCK_SIZE, KV_HEADS, LAYERS, AttentionShape
from cpu_ops._cli.timing.measure import Case, measure
from cpu_ops._cli.timing.roofline import Roofline, claim_cores, cycling, pool_bytes
from cpu_ops._providers import PROVIDERS
from cpu_ops._runtime import machine
from cpu_ops._runtime.library import ops
from cpu_ops._testing.samples import PagedBatch
from cpu_ops._weights.packed_weight import pack

COMPARED = ("triton", "native")
LAYER, ROWS = "granite-3.3-2b qkv", (1, 16, 512)
ATTENTION = {
    "Decode, 16 x 2048": AttentionShape(head_size=128, gqa_ratio=4, requests=16, queries=1, context=2048),
    "Prefill, 1 x 2048": AttentionShape(head_size=128, gqa_ratio=4, requests=1, queries=2048, context=2048),
}


def _copies(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Enough copies to overflow the caches, on huge pages like packed weights and KV caches."""
    memory = [ops._allocate_streamed(tensor.nbytes) for _ in range(pool_bytes() // tensor.nbytes + 1)]
    return [x.view(tensor.dtype).view(tensor.shape).copy_(tensor) for x in memory]


def _linear_cases(dtype: torch.dtype) -> Iterator[Case]:
    n, k = LAYERS[LAYER]
    plain = _copies(torch.randn(n, k, dtype=dtype))
    pools = {name: [pack(weight, provider=name, compress=False) for weight in plain] for name in COMPARED}
    for m in ROWS:
        x = torch.randn(m, k, dtype=dtype)
        yield Case(
            table="Linear",
            label=f"Linear, {n} x {k}, M = {m}",
            dtype=dtype,
            flops=2 * m * n * k,
            bytes=plain[0].nbytes + m * (n + k) * dtype.itemsize,
            ours={name: cycling(partial(cpu_ops.linear, x), pool) for name, pool in pools.items()},
            peers={"PyTorch": cycling(partial(F.linear, x), plain)},
        )


def _attention_case(dtype: torch.dtype, label: str, shape: AttentionShape) -> Case:
    head_size, gqa_ratio, requests, queries, context = shape
    batch = PagedBatch([(queries, context)] * requests, gqa_ratio * KV_HEADS, KV_HEADS, head_size, dtype, BLOCK_SIZE)
    query, key, value = (torch.stack(x).transpose(1, 2).contiguous() for x in (batch.queries, batch.keys, batch.values))
    dense = _copies(torch.stack([key, value]))
    options: dict[str, Any] = {"is_causal": queries > 1, "enable_gqa": True}

    def paged(provider: str) -> Any:
        # Each provider has its own layout inside a block of the cache.
        write, attend = PROVIDERS[provider].write_kv_cache_op, PROVIDERS[provider].paged_attention_op
        write(torch.cat(batch.keys), torch.cat(batch.values), batch.cache, torch.cat(batch.slots))
        return cycling(lambda cache: attend(batch.query, cache, *batch.arguments()[2:]), _copies(batch.cache))

    pairs = queries * context - queries * (queries - 1) // 2  # The query-key pairs that the causal mask leaves.
    return Case(
        table="Attention",
        label=label,
        dtype=dtype,
        flops=4 * requests * pairs * gqa_ratio * KV_HEADS * head_size,
        bytes=2 * (key.nbytes + query.nbytes),
        ours={name: paged(name) for name in COMPARED},
        peers={"PyTorch": cycling(lambda kv: F.scaled_dot_product_attention(query, kv[0], kv[1], **options), dense)},
    )


def _cases(dtype: torch.dtype) -> Iterator[Case]:
    yield from _linear_cases(dtype)
    for label, shape in ATTENTION.items():
        yield _attention_case(dtype, label, shape)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    PROVIDERS["triton"].load()
    claim_cores()
    roofline, rows = Roofline(), []
    for case in _cases(getattr(torch, arguments.dtype)):
        case.ours["triton"]()  # The first call compiles the kernel.
        result = measure(case, roofline, arguments.rounds)
        seconds = result.seconds | result.peer_seconds
        rows.append((case.label, *(f"{case.flops / taken / 1e9:.1f}" for taken in seconds.values())))
    title = f"GFLOP/s in {arguments.dtype}: {machine.cpu_name()}, {torch.get_num_threads()} threads"
    print_table(rows, ("", "Triton", f"Native, {cpu_ops.active_isa()}", "PyTorch"), title)


if __name__ == "__main__":
    main()
