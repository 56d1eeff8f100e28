"""Gives torch's own activations the same bits for an element wherever it lies in a tensor, for uncompiled code.

Their kernels use vectors, but scalar code with another `exp` for what is left at the end of each thread's share. Where
those ends fall depends on the batch. The functions that these are made of use vectors there too.
Way out: torch's kernels load the last elements into a vector.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _sigmoid(x: Tensor) -> Tensor:
    return (-x).exp_().add_(1).reciprocal_()


def _silu(x: Tensor) -> Tensor:
    return x / (-x).exp_().add_(1)


def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return (x * math.sqrt(0.5)).erf_().add_(1).mul_(x).mul_(0.5)
    return (x * x * x).mul_(0.044715).add_(x).mul_(math.sqrt(2 / math.pi)).tanh_().add_(1).mul_(x).mul_(0.5)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp_().log1p_().div_(beta))


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "sigmoid": _sigmoid,
    "silu": _silu,
    "gelu": _gelu,
    "softplus": _softplus,
    "rsqrt": lambda x: x.sqrt().reciprocal_(),  # In 16 bits, the scalar code rounds twice.
}


def _rounded_once(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    wide = function(x.to(torch.promote_types(x.dtype, torch.float32)), *args, **kwargs)
    return wide.to(x.dtype) if x.is_floating_point() else wide


def _in_place(function: Callable[..., Tensor], x: Tensor, **kwargs: Any) -> Tensor:
    return x.copy_(_rounded_once(function, x, **kwargs))


@functools.cache  # The kernels stay registered for as long as the result lives.
def apply() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, function in FUNCTIONS.items():
            library.impl(name, functools.partial(_rounded_once, function), "CPU")
            if hasattr(torch.ops.aten, f"{name}_"):
                library.impl(f"{name}_", functools.partial(_in_place, function), "CPU")
    return library
