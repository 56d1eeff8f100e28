"""Leaves unquantised weights plain, and on our kernel for plain weights, until we pack them.

As a model loads, vLLM packs each such layer for a kernel of its CPU build, and drops the weight. Registering our own
linear layers would miss some twenty subclasses of vLLM's.
Way out: a platform can supply the method of unquantised layers.
"""

from typing import Any

import cpu_ops
from cpu_ops._vllm_plugin.patches.mechanism import Patch, with_value


def _dispatch(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = cpu_ops.linear


_MODULES = ("vllm.model_executor.layers.utils", "vllm.model_executor.layers.vocab_parallel_embedding")

PATCH = Patch({f"{module}:dispatch_cpu_unquantized_gemm": with_value(_dispatch) for module in _MODULES})
