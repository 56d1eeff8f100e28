"""`F.linear` on a prepacked weight."""

import warnings

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from cpu_ops._ops.linear import linear
from cpu_ops._prepack.contents import Contents, TracedContents
from cpu_ops._runtime.library import FLOAT_DTYPES, constant_in_graphs, ops
from cpu_ops._weights.formats.blocks import UnpackedBlockFormat
from cpu_ops._weights.packed_weight import PackedWeight


def try_linear(input: Tensor, weight: Tensor, contents: Contents, bias: Tensor | None) -> Tensor | None:
    """Returns None for a call that our kernels do not cover, which torch then makes on a plain copy."""
    if (
        isinstance(contents, TracedContents)
        and isinstance(held := contents.settle(), PackedWeight)
        and isinstance(held._format, UnpackedBlockFormat)
    ):
        return ops.gguf_linear.default(input, *held._format.export(held._data), bias)
    if torch.compiler.is_exporting() or _is_in_forward_ad(contents) or _is_counting_flops():
        return None
    operand = contents.settle()
    if not _is_dense(input) or not (bias is None or (_is_dense(bias) and bias.shape == operand.shape[:1])):
        return None
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (input, weight, bias)):
        _warn_of_gradients()
        return None
    if not torch.is_autocast_enabled("cpu"):
        return linear(input, operand, bias)

    # Converting the weight would cost more than the GEMM, so that runs in the weight's dtype. It must not be one
    # with less range or precision than autocast's.
    dtype, result_dtype = operand.dtype, torch.get_autocast_dtype("cpu")
    if dtype not in (torch.float32, result_dtype):
        return None
    if input.dtype not in FLOAT_DTYPES or not (bias is None or bias.dtype in FLOAT_DTYPES):
        return None
    return linear(input.to(dtype), operand, None if bias is None else bias.to(dtype)).to(result_dtype)


@constant_in_graphs  # Dynamo cannot trace a warning, so it calls this once, as it compiles.
def _warn_of_gradients() -> None:
    message = "a gradient is needed, so a prepacked weight is unpacked on every call; use torch.inference_mode()"
    warnings.warn(message, stacklevel=5)


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested and x.is_cpu


def _is_in_forward_ad(contents: Contents) -> bool:
    if not isinstance(contents, TracedContents):
        return forward_ad._current_level >= 0
    # A traced graph enters forward mode without setting `_current_level`. The only sign is that it cannot nest.
    try:
        torch._C._exit_dual_level(level=torch._C._enter_dual_level())
    except RuntimeError:
        return True
    return False


def _is_counting_flops() -> bool:
    """`FlopCounterMode` knows only torch's ops. Registering ours with it would import Triton along with cpu_ops."""
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        type(mode).__module__ == "torch.utils.flop_counter" for mode in _get_current_dispatch_mode_stack()
    )
