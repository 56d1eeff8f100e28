"""Times the recurrent ops and latent attention at the sizes of real models, in bfloat16.

In decode, the state's bytes count twice, since they are read and written. The share is of the read bandwidth, and
beside it stands torch's in-place scaling of the same pages. In prefill, a layer is its two projections, its recurrent
ops, and the gated MLP or the active experts that follow, if any. Norms are left out.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import cpu_ops
from cpu_ops._cli.timing.measure import Case, measure
from cpu_ops._cli.timing.roofline import Roofline, claim_cores, cycling, pool_bytes
from cpu_ops._cli.timing.rounds import take_turns, timed
from cpu_ops._ops.latent import latent_attention
from cpu_ops._runtime.library import ops
from cpu_ops._testing.latent import LatentBatch
from cpu_ops._testing.recurrent import Convolution, Scan, batch_of

DTYPE, PROMPT, ROUNDS = torch.bfloat16, 512, 15


class Recurrent(NamedTuple):
    rule: str
    hidden_size: int
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    mlp_size: int

    def scan(self) -> Scan:
        return Scan(self.rule, self.heads, self.key_heads, self.key_size, self.value_size, DTYPE)


RECURRENT = {
    "Granite 4.0 H Micro": Recurrent("mamba2", 2048, 64, 1, 128, 64, 8192),
    "Nemotron-H 8B": Recurrent("mamba2", 4096, 128, 8, 128, 64, 0),
    "Qwen3.5-0.8B": Recurrent("gated_delta_rule", 1024, 16, 16, 128, 128, 3584),
    "Qwen3-Next": Recurrent("gated_delta_rule", 2048, 32, 16, 128, 128, 11 * 512),
}
LATENT_HEADS = {"DeepSeek-V2-Lite": 16, "Kimi K2": 64, "DeepSeek-V3": 128}


def _pool(like: Tensor) -> Tensor:
    """Enough copies of a tensor to overflow the caches, on huge pages as vLLM's cache is."""
    copies = max(2, pool_bytes() // like.nbytes)
    return ops._allocate_streamed(copies * like.nbytes).view(like.dtype).view(copies, *like.shape).copy_(like)


def _report(case: Case, roofline: Roofline) -> None:
    result = measure(case, roofline, ROUNDS)
    seconds = result.seconds["ours"]
    peers = "".join(
        f"; {name} takes {taken / seconds:.2f} times as long" for name, taken in result.peer_seconds.items()
    )
    print(f"{case.label}: {seconds * 1e3:.3f} ms, {result.shares['ours']:.0%} of the roofline{peers}", flush=True)


def recurrent_decode(name: str, requests: int) -> Case:
    layer = RECURRENT[name].scan()
    states = _pool(torch.randn(requests, layer.state_elements))
    tokens, batch = layer.tokens(requests), batch_of([1] * requests, [9] * requests, range(requests))
    return Case(
        table="Recurrent",
        label=f"{name}, decode of {requests}",
        dtype=torch.float32,
        flops=6 * states[0].numel(),
        bytes=2 * states[0].nbytes,
        ours={"ours": cycling(lambda state: layer.run(tokens, state, batch), states)},
        peers={"scaling in place": cycling(lambda state: state.mul_(-1), states)},
    )


def print_prefill_share(name: str) -> None:
    shape = RECURRENT[name]
    inner = shape.heads * shape.value_size
    channels = inner + 2 * shape.key_heads * shape.key_size
    calls: dict[str, Callable[[], object]] = {}
    for label, layer in {"convolution": Convolution(channels, 4, DTYPE), "recurrence": shape.scan()}.items():
        calls[label] = functools.partial(
            layer.run, layer.tokens(PROMPT), layer.stale_pages(1), batch_of([PROMPT], [0], [0])
        )
    hidden, mlp = shape.hidden_size, shape.mlp_size
    projections = {"in": (channels + inner, hidden), "out": (hidden, inner)}
    if mlp:
        projections |= {"gate and up": (2 * mlp, hidden), "down": (hidden, mlp)}
    for label, (n, k) in projections.items():
        weight = cpu_ops.pack_weight(torch.randn(n, k, dtype=DTYPE))
        calls[label] = functools.partial(cpu_ops.linear, torch.randn(PROMPT, k, dtype=DTYPE), weight)
    samples = take_turns({label: timed(call) for label, call in calls.items()}, ROUNDS)
    seconds = {label: statistics.median(figures["seconds"]) for label, figures in samples.items()}
    ours = seconds["convolution"] + seconds["recurrence"]
    layer_seconds, mixer_seconds = sum(seconds.values()), ours + seconds["in"] + seconds["out"]
    shares = f"{ours / layer_seconds:.0%} of the layer, {ours / mixer_seconds:.0%} without its MLP"
    print(f"{name}, prefill of {PROMPT}: {ours * 1e3:.1f} ms, {shares}", flush=True)


def latent_decode(name: str, requests: int, context: int) -> Case:
    heads, value_size, rope_size = LATENT_HEADS[name], 512, 64
    batch = LatentBatch([(1, context)] * requests, heads, value_size, rope_size, DTYPE, block_size=128)
    query, latent, cache, *step = batch.arguments()
    attend = functools.partial(latent_attention, query, latent, rope_size=rope_size, scale=batch.scale)
    return Case(
        table="Latent attention",
        label=f"{name}, decode of {requests} x {context}",
        dtype=DTYPE,
        flops=2 * requests * context * heads * (2 * value_size + rope_size),
        bytes=requests * context * latent[0].nbytes,
        ours={"ours": cycling(lambda copy: attend(copy, *step), _pool(cache))},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["recurrent", "latent"])
    only = parser.parse_args().only
    claim_cores()
    roofline = Roofline()
    for name in RECURRENT if only != "latent" else ():
        for requests in (1, 16):
            _report(recurrent_decode(name, requests), roofline)
        print_prefill_share(name)
    for name in LATENT_HEADS if only != "recurrent" else ():
        for requests, context in ((1, 8192), (16, 2048)):
            _report(latent_decode(name, requests, context), roofline)


if __name__ == "__main__":
    main()
