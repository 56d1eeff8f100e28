"""Makes our quantised kernels the only ones that vLLM's methods choose from. Apply it with the three classes.

`register_linear_kernel` puts a kernel last, after stock kernels that accept a layer although their op is not installed.
Way out: `register_linear_kernel` takes a priority.
"""

from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch

_LISTS = "vllm.model_executor.kernels.linear:_POSSIBLE"


def _only(kernel: type) -> dict[Any, list[type]]:
    from vllm.platforms import PlatformEnum

    return {PlatformEnum.CPU: [kernel]}


PATCH = Patch(
    {
        f"{_LISTS}_KERNELS": lambda stock, mixed, int8, float8: _only(mixed),
        f"{_LISTS}_INT8_KERNELS": lambda stock, mixed, int8, float8: _only(int8),
        f"{_LISTS}_FP8_KERNELS": lambda stock, mixed, int8, float8: _only(float8),
        f"{_LISTS}_FP8_BLOCK_KERNELS": lambda stock, mixed, int8, float8: _only(float8),
        f"{_LISTS}_WFP8A16_KERNELS": lambda stock, mixed, int8, float8: _only(float8),
    }
)
