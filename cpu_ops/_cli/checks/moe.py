"""Checks of the MoE ops.

The reference runs each expert through `linear`, which has checks of its own. A float64 reference would round the
intermediate activations differently, and so need a far wider tolerance.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import cpu_ops
from cpu_ops._ops.moe import Experts, expert_linear, moe, pack_experts, route
from cpu_ops._runtime.library import ops
from cpu_ops._testing import reference
from cpu_ops._testing.reference import Expected
from cpu_ops._testing.samples import FORMATS, compressible_weight, quantized_weight
from cpu_ops._weights.packed_weight import pack

_EXPERTS, _TOP_K = 3, 2


def _projection(name: str, n: int, k: int, dtype: torch.dtype) -> tuple[Experts, list[tuple[Any, torch.Tensor]]]:
    """Returns one projection of all experts, and also each expert's own weight and bias."""
    bias = torch.randn(_EXPERTS, n, dtype=dtype)
    if name in FORMATS:
        codes = [quantized_weight(n, k, **FORMATS[name]) for _ in range(_EXPERTS)]
        stacked: dict[str, Any] = {key: torch.cat([expert[key] for expert in codes]) for key in ("values", "scales")}
        together = Experts(cpu_ops.pack_quantized(**codes[0] | stacked), _EXPERTS, bias)
        return together, [(cpu_ops.pack_quantized(**expert), b) for expert, b in zip(codes, bias, strict=True)]
    if name == "int4":
        values, quantize = torch.randn(_EXPERTS, n, k, dtype=dtype) / 50, partial(cpu_ops.pack_weight, quantize="int4")
        return pack_experts(values, bias=bias, packer=quantize), list(zip(map(quantize, values), bias, strict=True))
    values = compressible_weight(_EXPERTS * n, k).to(dtype).view(_EXPERTS, n, k)
    if name == "compressed":
        together = Experts(pack(values.flatten(0, 1), compress=True), _EXPERTS, bias)
    else:
        together = pack_experts(values, bias=bias)
    return together, list(zip(values, bias, strict=True))


def moe_layers(dtype: torch.dtype) -> Iterator[float]:
    for name in ("packed", *["compressed"] * (dtype == torch.bfloat16), *FORMATS, "int4"):
        hidden, intermediate = (70, 37) if name in ("packed", "int4") else (256, 128)
        gate_up, each_gate_up = _projection(name, 2 * intermediate, hidden, dtype)
        down, each_down = _projection(name, hidden, intermediate, dtype)
        for tokens in (1, 23):
            x, weights = torch.randn(tokens, hidden, dtype=dtype), torch.rand(tokens, _TOP_K)
            ids = torch.randint(_EXPERTS, (tokens, _TOP_K))
            ids[1::5, 0] = -1  # This choice is skipped. In the reference, it picks the zeros at the end.
            outputs = [
                cpu_ops.linear(cpu_ops.linear(x, *first, activation="silu", gated=True), *second)
                for first, second in zip(each_gate_up, each_down, strict=True)
            ]
            chosen = torch.stack([*outputs, torch.zeros_like(x)]).double()[ids, torch.arange(tokens)[:, None]]
            terms = chosen * weights[..., None]
            expected = Expected(terms.sum(1), terms.abs().sum(1) * 2**-22)
            yield expected.error(moe(x, ids, weights, gate_up, down, "silu"))
            alone = torch.stack(
                [*(cpu_ops.linear(x, *first) for first in each_gate_up), x.new_zeros(tokens, 2 * intermediate)]
            )
            is_same = torch.equal(
                expert_linear(x, ids, gate_up, 2 * intermediate),
                alone[ids, torch.arange(tokens)[:, None]].flatten(0, 1),
            )
            yield 0 if is_same else torch.inf
    yield _clamped_swiglu(dtype)
    yield _squared_relu(dtype)


def router(dtype: torch.dtype) -> Iterator[float]:
    scores = torch.randn(70, 128, dtype=dtype)
    expected = scores.sort(descending=True, stable=True).indices[:, :8]
    yield 0 if torch.equal(ops._top_k.default(scores, 8), expected) else torch.inf
    # Logits that differ by quarters, and a bias of tenths, leave no two merits so close that rounding could swap them.
    logits = (torch.rand(70, 32).argsort() / 4 - 4).to(dtype)
    clustered = {"uses_sigmoid": True, "bias": torch.arange(32) % 3 / 10, "clusters": 4, "top_clusters": 2}
    for options in ({}, {"renormalizes": True}, clustered | {"renormalizes": True, "scale": 2.5}):
        (ids, weights), (expected_ids, values) = route(logits, 4, **options), reference.route(logits, 4, **options)
        yield Expected(values, values * 2**-18).error(weights) if torch.equal(ids.long(), expected_ids) else torch.inf


def _clamped_swiglu(dtype: torch.dtype) -> float:
    """Only MoE has this activation. With identity weights, the output is the activation itself."""
    x = torch.randn(500, 2, dtype=dtype) * 5
    layers = pack_experts(torch.eye(2, dtype=dtype)[None]), pack_experts(torch.ones(1, 2, 1, dtype=dtype))
    out = moe(x, torch.zeros(len(x), 1, dtype=torch.int32), torch.ones(len(x), 1), *layers, "clamped_swiglu")
    gate, up = x[:, 0].double().clamp(max=7), x[:, 1].double().clamp(-7, 7)
    expected = Expected(gate * torch.sigmoid(1.702 * gate) * (up + 1), gate.abs() * (up.abs() + 1) * 2**-20)
    return expected.error(out[:, 0])


def _squared_relu(dtype: torch.dtype) -> float:
    """Only MoE has this one too, and its experts have no gate."""
    x, identity = torch.randn(500, 1, dtype=dtype), pack_experts(torch.ones(1, 1, 1, dtype=dtype))
    out = moe(x, torch.zeros(len(x), 1, dtype=torch.int32), torch.ones(len(x), 1), identity, identity, "squared_relu")
    return Expected(x.double().relu().square(), x.double().square() * 2**-24).error(out)
