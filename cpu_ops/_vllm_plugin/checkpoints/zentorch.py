"""Hands quantised layers to vLLM's own zentorch kernels, on the CPUs where those work.

On other CPUs they die of an illegal instruction or return NaN. So we check the CPU first, and then each layer's result.
"""

from typing import Any

import torch
from vllm.model_executor.kernels.linear import ZentorchInt8ScaledMMLinearKernel, ZentorchWNA16LinearKernel

import cpu_ops
from cpu_ops import _providers
from cpu_ops._vllm_plugin import logger
from cpu_ops._vllm_plugin.patches import zen_platform

_failed: set[type] = set()


def _is_safe() -> bool:
    """The zentorch provider takes bfloat16 only on CPUs where zentorch's kernels work, so this follows its choice."""
    return _providers.for_packing(torch.bfloat16) == "zentorch" and torch.get_default_dtype() == torch.bfloat16


def _build(kernel: Any, config: Any, *names: Any) -> Any:
    """Returns an instance of `kernel`, or None if that does not take such a layer."""
    with zen_platform.PATCH.applied(False):
        is_supported = not hasattr(kernel, "is_supported") or kernel.is_supported()[0]  # vLLM 0.34 lacks it for int4.
        return kernel(config, *names) if is_supported and kernel.can_implement(config)[0] else None


def int8_kernel(ours: Any) -> Any:
    return _build(ZentorchInt8ScaledMMLinearKernel, ours.config, ours.layer_param_names) if _is_safe() else None


def int4_kernel(ours: Any, layer: Any, activations: str) -> Any:
    # zentorch reads only compressed-tensors' packing, and has int8 activations only for weights with no zero points.
    fits = getattr(getattr(layer, ours.w_q_name), "packed_dim", None) == 1
    if not _is_safe() or not fits or (activations != "float" and ours.config.zero_points):
        return None
    return _build(ZentorchWNA16LinearKernel, ours.config, ours.w_q_name, ours.w_s_name, ours.w_zp_name)


def takes_over(kernel: Any, layer: Any, ours: cpu_ops.PackedWeight) -> bool:
    """Lets the kernel pack the layer, and returns whether its result for a random input agrees with ours."""
    if type(kernel) in _failed:
        return False
    x = torch.randn(3, ours.shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.bfloat16)
    expected = cpu_ops.linear(x, ours).float()
    try:
        with zen_platform.PATCH.applied(ours._quantizes_activations):
            kernel.process_weights_after_loading(layer)
        if (kernel.apply_weights(layer, x).float() - expected).norm() <= 0.03 * expected.norm():
            return True
        reason = "it gave wrong numbers"
    except RuntimeError as error:
        reason = str(error)
    _failed.add(type(kernel))
    logger.warning("cpu-ops uses its own kernels in place of %s, since %s", type(kernel).__name__, reason)
    return False
