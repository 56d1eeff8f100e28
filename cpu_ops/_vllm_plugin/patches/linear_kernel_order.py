"""Puts our quantised kernels first in the lists that vLLM's quantisation methods choose from."""

import functools

from vllm.platforms import PlatformEnum

from cpu_ops._vllm_plugin import stock_build
from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target
from cpu_ops._vllm_plugin.quantization import linear_kernels

_KernelLists = dict[PlatformEnum, list[type]]

_OUR_KERNELS = {
    "_POSSIBLE_KERNELS": linear_kernels.MixedPrecisionKernel,
    "_POSSIBLE_INT8_KERNELS": linear_kernels.Int8Kernel,
    "_POSSIBLE_FP8_KERNELS": linear_kernels.Float8Kernel,
    "_POSSIBLE_FP8_BLOCK_KERNELS": linear_kernels.Float8Kernel,
    "_POSSIBLE_WFP8A16_KERNELS": linear_kernels.Float8Kernel,
}


def _put_first(ours: type, stock: _KernelLists) -> _KernelLists:
    """vLLM's kernels stay on the list, for the layers that ours turn down, only if their ops are installed."""
    fallbacks = stock[PlatformEnum.CPU] if stock_build.is_installed() else []
    return {**stock, PlatformEnum.CPU: [ours, *fallbacks]}


PATCH = Patch(
    reason="`register_linear_kernel` puts a kernel last, after stock kernels that accept a layer even when their op "
    "is not installed.",
    way_out="`register_linear_kernel` takes a priority.",
    targets=[
        Target(f"vllm.model_executor.kernels.linear:{name}", None, functools.partial(_put_first, kernel))
        for name, kernel in _OUR_KERNELS.items()
    ],
)
