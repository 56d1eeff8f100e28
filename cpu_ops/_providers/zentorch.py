"""Linear layers on zentorch. The op that calls it is in csrc/torch/ops/zentorch.cpp.

Some zentorch calls crash or give wrong numbers on a CPU that they were not made for. So `load` tests which dtypes are
safe here, and a weight reaches zentorch only if it was packed in one of those.

A prepacked weight [N, K] is held in one tensor, in rows of K elements:

    | zentorch's layout: N rows or more, padded to at least N + 1 | the plain values: N rows |

The plain values are there because zentorch cannot unpack, and are left out if the weight is for `linear` only. A weight
that is not prepacked is just its N plain rows, so the number of rows tells the two apart.
"""

import functools
import importlib.util
import os

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from cpu_ops._providers.base import Fusion, Provider
from cpu_ops._runtime import machine, settings
from cpu_ops._runtime.forks import serial_after_fork
from cpu_ops._runtime.library import available_isas, ops

_zen = torch.ops.zentorch
_NEEDED = ("zentorch_linear_unary", "zentorch_linear_unary_binary", "zentorch_linear_binary_binary")


def is_installed() -> bool:
    """Whether the package is there, and this CPU can import it."""
    return importlib.util.find_spec("zentorch") is not None and "avx2" in available_isas()


@functools.cache
def _safe_dtypes(prepacks: bool) -> tuple[torch.dtype, ...]:
    if not is_installed():
        raise settings.SettingError(
            "CPU_OPS_PROVIDER is 'zentorch', which needs an x86 CPU with AVX2 and the `zen` extra of cpu-ops; "
            "install that, or use one of: auto, native"
        )
    try:
        return _import_and_test(prepacks)
    except Exception as error:  # A broken install may raise anything.
        raise settings.SettingError(
            f"CPU_OPS_PROVIDER is 'zentorch', which does not work here ({error!r}); mend it, or use: auto, native"
        ) from error


def _import_and_test(prepacks: bool) -> tuple[torch.dtype, ...]:
    if not prepacks:
        # ZenDNN caches a packed copy of each weight by its address, and would reuse it for a new weight there.
        os.environ["ZENDNNL_MATMUL_WEIGHT_CACHE"] = "0"
    importlib.import_module("zentorch")
    for name in (*_NEEDED, *(["zentorch_weight_prepack_for_linear"] if prepacks else [])):
        if not hasattr(_zen, name):
            raise RuntimeError(f"it lacks the op {name}")
    bfloat16 = machine.is_zen_with_avx512() and _zen.zentorch_is_bf16_supported()
    dtypes = (torch.float32, torch.bfloat16) if bfloat16 else (torch.float32,)
    # The first use may come in the middle of a trace, but the test needs real tensors.
    with _disable_current_modes(), torch.no_grad(), torch.device("cpu"):
        for dtype in dtypes:
            _compare_with_native(dtype, prepacks)
    return dtypes


def _compare_with_native(dtype: torch.dtype, prepacks: bool) -> None:
    """Tries each activation. Every weight is put at the same address, to expose a cache that goes by address."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype)

    data = _pack(random(80, 96), prepacks)
    for m, activation, gated in ((1, 0, False), (40, 1, False), (3, 2, True), (40, 3, False), (3, 4, True)):
        x, weight, bias, residual = random(m, 96), random(80, 96) / 8, random(80), random(m, 40 if gated else 80)
        data.copy_(_pack(weight, prepacks))
        actual = ops._zentorch_linear.default(x, data, 80, bias, activation, gated, 1.0, residual).float()
        expected = ops.linear.default(x.float(), weight.float(), bias.float(), activation, gated, 1.0, residual.float())
        if not (actual - expected).norm() <= max(1e-4, 4 * torch.finfo(dtype).eps) * expected.norm():
            raise RuntimeError(f"its {dtype} linear layer gave wrong numbers")


def _pack(weight: Tensor, prepacks: bool, keep_values: bool = True) -> Tensor:
    if not prepacks:
        return weight.clone(memory_format=torch.contiguous_format)
    n, k = weight.shape
    layout = _zen.zentorch_weight_prepack_for_linear(weight.contiguous())
    # The result has the shape [N, K], but the layout fills its whole storage, which may be longer.
    layout = layout.as_strided((layout.untyped_storage().nbytes() // layout.itemsize,), (1,))
    layout_rows = len(layout) // k + 1
    data = weight.new_zeros(layout_rows + (n if keep_values else 0), k)
    data.view(-1)[: len(layout)] = layout
    if keep_values:
        data[layout_rows:] = weight
    return data


class Zentorch(Provider):
    name = "zentorch"
    linear_op = ops._zentorch_linear.default
    missing_fusions = frozenset({Fusion.MERGED_GATE, Fusion.NORM, Fusion.LATE_SCALE})

    def load(self) -> tuple[torch.dtype, ...]:
        return _safe_dtypes(settings.zentorch_prepacks())

    def can_pack(self, weight: Tensor) -> bool:
        # Leave empty weights to the native packer, which handles them. Leave weights to it while tracing too, since
        # the size of zentorch's buffer is unknown until it runs.
        return super().can_pack(weight) and not torch.compiler.is_dynamo_compiling() and weight.numel() > 0

    def pack(self, weight: Tensor, *, compress: bool, for_linear_only: bool) -> Tensor:
        with serial_after_fork():
            return _pack(weight, settings.zentorch_prepacks(), keep_values=not for_linear_only)

    def rows(self, data: Tensor, indices: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        return torch.embedding(data[len(data) - shape[0] :], indices)
