"""Supplies the ops that vLLM expects to find in `torch.ops._C`, which its own CPU build would define.

Way out: vLLM's runner and layers fall back to torch code, or ask the platform for these ops.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from cpu_ops._ops import runner
from cpu_ops._runtime.library import ops


def static_scaled_fp8_quant(out: Tensor, x: Tensor, scale: Tensor, group_shape: list[int] | None = None) -> None:
    """Writes `x / scale` to the FP8 tensor `out`. vLLM calls this to quantise a plain weight as it loads."""
    if scale.numel() != 1:
        raise ValueError(f"cpu-ops quantises to FP8 with one scale for the tensor, but got {list(scale.shape)} scales")
    limit = torch.finfo(out.dtype).max
    divisor = scale.item() or 1.0  # A weight of zeros has a scale of 0.
    out.copy_(x.to(torch.float32, copy=True).div_(divisor).clamp_(-limit, limit))


def _gated(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: activation(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :]


def _gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


# Activation layers look these up in their constructors, even though they then run plain torch code. They look up the
# gated ones only on Power.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_new": _gelu_tanh,
    "gelu_fast": _gelu_tanh,
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "silu_and_mul": _gated(F.silu),
    "gelu_and_mul": _gated(F.gelu),
    "gelu_tanh_and_mul": _gated(_gelu_tanh),
}

_library = torch.library.Library("_C", "FRAGMENT")


def _define(name: str, signature: str, function: Callable[..., object]) -> None:
    if not hasattr(torch.ops._C, name):
        _library.define(name + signature)
        _library.impl(name, function, "CompositeExplicitAutograd")


def _with_out_argument(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], None]:
    def op(out: Tensor, x: Tensor) -> None:
        out.copy_(function(x))

    return op


def apply() -> None:
    for name in runner.NAMES:
        # vLLM calls our `_NAME` as `NAME_cpu`. It is an alias, since a second op would add a trip through Python.
        setattr(torch.ops._C, f"{name[1:]}_cpu", getattr(ops, name))
    for name, function in _ACTIVATIONS.items():
        _define(name, "(Tensor(a!) out, Tensor input) -> ()", _with_out_argument(function))
    # vLLM's own top-k and top-p code calls these on ARM and Power.
    _define("cpu_topk_sampling", "(Tensor(a!) logits, Tensor k) -> ()", lambda x, k: ops._top_k_top_p(x, k, None))
    _define("cpu_topp_sampling", "(Tensor(a!) logits, Tensor p) -> ()", lambda x, p: ops._top_k_top_p(x, None, p))
    _define("cpu_topk_topp_sampling", "(Tensor(a!) logits, Tensor k, Tensor p) -> ()", ops._top_k_top_p.default)
    signature = "(Tensor(a!) out, Tensor input, Tensor scale, int[]? group_shape=None) -> ()"
    _define("static_scaled_fp8_quant", signature, static_scaled_fp8_quant)
    # vLLM's version binds all memory to one NUMA node. Ours does nothing, since our threads may span several nodes.
    _define("init_cpu_memory_env", "(SymInt[] node_ids) -> ()", lambda node_ids: None)
