"""The MoE (mixture of experts) op, in which each expert is an MLP."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cpu_ops._ops.pack import pack_quantized
from cpu_ops._providers import NATIVE
from cpu_ops._runtime import linear_args
from cpu_ops._runtime.library import fake, ops
from cpu_ops._weights.packed_weight import PackedWeight, pack

# "clamped_swiglu" is gpt-oss's: gate * sigmoid(1.702 * gate) * (up + 1), with gate and |up| clamped to at most 7.
# "squared_relu" is Nemotron-H's. Its experts have no gate, so their `gate_up` is only the up projection.
ACTIVATIONS = (*linear_args.ACTIVATIONS, "clamped_swiglu", "squared_relu")

# A packed weight is stored in panels of 16 rows, and a compressed one in bands of 4 panels. The kernel can only start
# an expert at the start of one.
_PANEL, _BAND = 16, 64


class Experts(NamedTuple):
    """The same projection of all experts, stacked into one weight."""

    weight: PackedWeight
    experts: int
    bias: Tensor | None = None


def _stack(tensor: Tensor) -> Tensor:
    """Turns [experts, N, ...] into one matrix, padding each expert to whole panels."""
    if padding := -tensor.shape[1] % _PANEL:
        tensor = torch.cat([tensor, tensor.new_zeros(len(tensor), padding, tensor.shape[2])], 1)
    return tensor.flatten(0, 1)


def pack_experts(
    values: Tensor,
    *others: Tensor | None,
    bias: Tensor | None = None,
    packer: Callable[..., PackedWeight] | None = None,
    **scheme: Any,
) -> Experts:
    """Takes the arguments of `pack_weight`, `pack_quantized` or `packer`, with the experts as a first axis."""
    if others or packer:
        stacked: Any = (None if tensor is None else _stack(tensor) for tensor in (values, *others))
        weight = (packer or pack_quantized)(*stacked, **scheme)
    else:
        weight = pack(_stack(values), provider=NATIVE, compress=None if values.shape[1] % _BAND == 0 else False)
    return Experts(weight, len(values), bias)


def moe(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Experts, down: Experts, activation: str) -> Tensor:
    """Sends each row of x to the experts in its row of `ids`, and adds their outputs up with `weights`.

    An id of -1 is skipped. The rows of `gate_up` are `cat([gate, up])`.
    """
    layers = (gate_up.weight._data, down.weight._data, gate_up.bias, down.bias)
    sizes = (down.experts, down.weight._format.in_features)
    return ops._moe.default(x, ids, weights, *layers, *sizes, ACTIVATIONS.index(activation))


def expert_linear(x: Tensor, ids: Tensor, projection: Experts, n: int) -> Tensor:
    """One projection of the experts, with `n` rows each. The result has a row for each element of `ids`."""
    return ops._expert_linear.default(x, ids, projection.weight._data, projection.bias, projection.experts, n)


def activate(gate_up: Tensor, activation: str) -> Tensor:
    """What `moe` does between its projections, for the activations that experts have."""
    if activation == "squared_relu":
        return gate_up.relu().square()
    gate, up = gate_up.float().chunk(2, -1)
    if activation == "clamped_swiglu":
        gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
        return (gate * (1.702 * gate).sigmoid() * up).to(gate_up.dtype)
    gate = (
        F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh" if "tanh" in activation else "none")
    )
    return (gate * up).to(gate_up.dtype)


def route(
    logits: Tensor,
    top_k: int,
    *,
    uses_sigmoid: bool = False,
    bias: Tensor | None = None,
    clusters: int = 1,
    top_clusters: int = 1,
    renormalizes: bool = False,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Returns the `ids` and `weights` for `moe`. csrc/core/moe/router.h says how they are chosen."""
    both = ops._route.default(logits, bias, top_k, uses_sigmoid, clusters, top_clusters, renormalizes, scale)
    return both[0], both[1].view(torch.float32)


@fake("_route", returns_floats=False)
def _(logits: Tensor, bias: Tensor | None, top_k: int, *args: Any) -> Tensor:
    return logits.new_empty((2, logits.shape[0], top_k), dtype=torch.int32)


@fake("_moe")
def _(x: Tensor, *args: Any) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@fake("_expert_linear")
def _(x: Tensor, ids: Tensor, weight: Tensor, bias: Tensor | None, experts: int, n: int) -> Tensor:
    return x.new_empty((ids.numel(), n))


@fake("_top_k", returns_floats=False)
def _(scores: Tensor, k: int) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], k), dtype=torch.int64)
