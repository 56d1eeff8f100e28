"""A mixture of experts, each a gated MLP."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cpu_ops._ops.linear import ACTIVATIONS as _LINEAR_ACTIVATIONS
from cpu_ops._runtime.library import fake, ops
from cpu_ops._weights.packed_weight import PackedWeight, pack
from cpu_ops._weights.quantized import pack_quantized

# The last is gpt-oss's: g * sigmoid(1.702 g) * (u + 1), with g and |u| at most 7.
ACTIVATIONS = (*_LINEAR_ACTIVATIONS, "clamped_swiglu")

_PANEL, _BAND = 16, 64


class Experts(NamedTuple):
    """One layer of every expert."""

    weight: PackedWeight
    experts: int
    bias: Tensor | None = None


def _stack(tensor: Tensor) -> Tensor:
    """From [experts, N, ...] to one matrix in which each expert starts on a panel."""
    padding = -tensor.shape[1] % _PANEL
    return (F.pad(tensor, (0, 0, 0, padding)) if padding else tensor).flatten(0, 1)


def pack_experts(values: Tensor, *codes: Tensor | None, bias: Tensor | None = None, **scheme: Any) -> Experts:
    """Takes the arguments of `pack_weight` or of `pack_quantized`, each tensor with the experts as a first axis."""
    packer: Callable[..., PackedWeight] = pack_quantized if codes else pack
    stacked = (None if tensor is None else _stack(tensor) for tensor in (values, *codes))
    if not codes:  # Compressed experts have to start on a band.
        scheme = {"provider": "native", "compress": None if values.shape[1] % _BAND == 0 else False}
    return Experts(packer(*stacked, **scheme), len(values), bias)


def moe(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Experts, down: Experts, activation: str) -> Tensor:
    """Sends each row of x to the experts in its row of `ids`, and adds their outputs up with `weights`.

    An id of -1 is skipped. The rows of `gate_up` are `cat([gate, up])`.
    """
    layers = (gate_up.weight._data, down.weight._data, gate_up.bias, down.bias)
    sizes = (down.experts, down.weight._depth)
    return ops._moe.default(x, ids, weights, *layers, *sizes, ACTIVATIONS.index(activation))


@fake("_moe")
def _(x: Tensor, *args: Any) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)
