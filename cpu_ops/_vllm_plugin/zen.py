"""Hands quantised layers to vLLM's own zentorch kernels, on the CPUs where those work.

On others they die of an illegal instruction or give NaN, so the CPU is asked first, and then each layer is checked.
"""

from typing import Any

import torch

import cpu_ops
from cpu_ops import _providers
from cpu_ops._vllm_plugin import internals, logger

_failed: set[type] = set()


def _is_safe() -> bool:
    """The provider takes bfloat16 only on a Zen with AVX-512, and if zentorch agrees."""
    return _providers.for_packing(torch.bfloat16) == "zentorch" and torch.get_default_dtype() == torch.bfloat16


def int8_kernel(ours: Any) -> Any:
    return internals.zentorch_kernel("int8", ours.config, ours.layer_param_names) if _is_safe() else None


def int4_kernel(ours: Any, layer: Any, activations: str) -> Any:
    # It reads only compressed-tensors' packing, and has int8 activations only for weights with no zero points.
    fits = getattr(getattr(layer, ours.w_q_name), "packed_dim", None) == 1
    if not _is_safe() or not fits or (activations != "float" and ours.config.zero_points):
        return None
    return internals.zentorch_kernel("int4", ours.config, ours.w_q_name, ours.w_s_name, ours.w_zp_name)


def takes_over(kernel: Any, layer: Any, ours: cpu_ops.PackedWeight) -> bool:
    """Lets the kernel pack the layer, and compares it with ours."""
    if type(kernel) in _failed:
        return False
    x = torch.randn(3, ours.shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.bfloat16)
    expected = cpu_ops.linear(x, ours).float()
    try:
        with internals.on_zen(int8_activations=ours._scheme is not None and ours._scheme.activations != 0):
            kernel.process_weights_after_loading(layer)
        if (kernel.apply_weights(layer, x).float() - expected).norm() <= 0.03 * expected.norm():
            return True
        reason = "it gave wrong numbers"
    except RuntimeError as error:
        reason = str(error)
    _failed.add(type(kernel))
    logger.warning("cpu-ops uses its own kernels in place of %s, since %s", type(kernel).__name__, reason)
    return False
