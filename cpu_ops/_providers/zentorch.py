"""Linear layers on zentorch.

zentorch has calls that crash or give wrong numbers on a CPU that they were not made for, so `start` finds out what is
safe here, and only `pack` makes weights that reach it.

A weight [N, K] is held as rows of K: zentorch's layout, which may be longer than N rows, a spare row, and then the
plain values, since zentorch cannot unpack. A weight that is not prepacked is just its N rows.
"""

import importlib
import os

import torch
from torch import Tensor

from cpu_ops._ops.linear import ACTIVATIONS
from cpu_ops._providers.shared import check, op_like, refuse_fusions
from cpu_ops._runtime import machine as _machine
from cpu_ops._runtime.library import ops
from cpu_ops._testing import reference as _reference
from cpu_ops._weights.packed_weight import PLAIN

_zen = torch.ops.zentorch
_POST_OPS = ("none", "relu", "silu", "gelu_erf", "gelu_tanh")  # In the order of ACTIVATIONS.
_NEEDED = ("zentorch_linear_unary", "zentorch_linear_unary_binary", "zentorch_linear_binary_binary")


def start(prepacks: bool) -> tuple[torch.dtype, ...]:
    """Loads zentorch, and returns the dtypes that it can take. Raises if it does not work."""
    if not prepacks:
        # ZenDNN would keep a packed copy of each weight under its address, and use it for the next weight there.
        os.environ["ZENDNNL_MATMUL_WEIGHT_CACHE"] = "0"
    importlib.import_module("zentorch")
    for name in (*_NEEDED, *(["zentorch_weight_prepack_for_linear"] if prepacks else [])):
        if not hasattr(_zen, name):
            raise RuntimeError(f"it lacks the op {name}")
    bfloat16 = _machine.is_zen_with_avx512() and _zen.zentorch_is_bf16_supported()
    dtypes = (torch.float32, torch.bfloat16) if bfloat16 else (torch.float32,)
    with torch.utils._python_dispatch._disable_current_modes(), torch.no_grad(), torch.device("cpu"):
        for dtype in dtypes:
            _check_numbers(dtype, prepacks)
    return dtypes


def _check_numbers(dtype: torch.dtype, prepacks: bool) -> None:
    """Each form of call, on weights that follow each other at one address."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype)

    data = pack(random(80, 96), prepacks)
    for rows, activation, gated in ((1, 0, False), (40, 1, False), (3, 2, True), (40, 3, False), (3, 4, True)):
        x, weight, bias, residual = random(rows, 96), random(80, 96) / 8, random(80), random(rows, 40 if gated else 80)
        data.copy_(pack(weight, prepacks))
        actual = _linear(x, data, 80, bias, activation, gated, 1.0, residual).double()
        options = {"activation": ACTIVATIONS[activation], "gated": gated, "residual": residual}
        exact = _reference.linear(x, weight, bias, **options).value  # type: ignore[arg-type]
        if not (actual - exact).norm() <= max(1e-4, 4 * torch.finfo(dtype).eps) * exact.norm():
            raise RuntimeError(f"its {dtype} linear layer gave wrong numbers")


def pack(weight: Tensor, prepacks: bool, keep_values: bool = True) -> Tensor:
    if not prepacks:
        return weight.clone(memory_format=torch.contiguous_format)
    columns, depth = weight.shape
    layout = _zen.zentorch_weight_prepack_for_linear(weight.contiguous())
    layout = layout.as_strided((layout.untyped_storage().nbytes() // layout.itemsize,), (1,))
    rows = len(layout) // depth + 1
    data = weight.new_zeros(rows + (columns if keep_values else 0), depth)
    data.view(-1)[: len(layout)] = layout
    if keep_values:
        data[rows:] = weight
    return data


@op_like("_linear", "_zentorch_linear")
def _linear(
    x: Tensor,
    weight: Tensor,
    columns: int,
    bias: Tensor | None = None,
    activation: int = 0,
    gated: bool = False,
    out_scale: float = 1.0,
    residual: Tensor | None = None,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
    *others: object,
) -> Tensor:
    refuse_fusions("zentorch", *others)
    prepacked = {"is_weight_prepacked": len(weight) > columns}
    weight, up = weight[:columns], None if up is None else up[:columns]
    out = check(ops._linear.default, x, weight, PLAIN, bias, activation, gated, out_scale, residual, up, up_bias)
    if out.numel() == 0:
        return out
    x = x.contiguous().view(-1, x.shape[-1])
    bias, up_bias = (None if vector is None else vector.contiguous() for vector in (bias, up_bias))
    residual = None if residual is None else residual.contiguous().view(len(x), -1)
    post_op = _POST_OPS[activation]

    if up is not None:
        factor = _zen.zentorch_linear_unary.default(x, up, up_bias, **prepacked)
        y = _zen.zentorch_linear_unary_binary.default(
            x, weight, factor, bias, post_op_1=post_op, post_op_2="mul", **prepacked
        )
    elif gated:
        gate, factor = _zen.zentorch_linear_unary.default(x, weight, bias, **prepacked).chunk(2, -1)
        y = _reference.ACTIVATIONS[ACTIVATIONS[activation]](gate) * factor
    elif residual is not None and out_scale == 1:
        y = _zen.zentorch_linear_unary_binary.default(
            x, weight, residual, bias, post_op_1=post_op, post_op_2="add", **prepacked
        )
        residual = None
    elif residual is not None and activation == 0 and x.dtype == torch.float32:
        scales = torch.full_like(residual, out_scale)
        y = _zen.zentorch_linear_binary_binary.default(
            x, weight, scales, residual, bias, post_op_1="mul", post_op_2="add", **prepacked
        )
        residual, out_scale = None, 1
    else:
        y = _zen.zentorch_linear_unary.default(x, weight, bias, post_op=post_op, **prepacked)

    if residual is not None:
        y = torch.add(residual, y, alpha=out_scale, out=y)
    elif out_scale != 1:
        y *= out_scale
    return y.view(out.shape).detach()
