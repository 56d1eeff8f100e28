"""Hands quantised layers to vLLM's own zentorch kernels, on the CPUs where those work.

On other CPUs they die of an illegal instruction or return NaN. So we check the CPU first, and then each layer's result.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import ZentorchInt8LinearKernel, ZentorchWNA16LinearKernel

import cpu_ops
from cpu_ops import _providers
from cpu_ops._vllm_plugin import logger
from cpu_ops._vllm_plugin.layers.base import OurLayer
from cpu_ops._vllm_plugin.patches import zen_platform

_failed: set[type] = set()


class ZentorchLinear(OurLayer):
    """Its weight stays in the module's parameters, in zentorch's layout."""

    kind, can_unpack = "linear", False

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def forward(self, module: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._kernel.apply_weights(module, x, bias)


def _is_safe() -> bool:
    """The zentorch provider takes bfloat16 only on CPUs where zentorch's kernels work, so this follows its choice."""
    return _providers.for_packing(torch.bfloat16) == "zentorch" and torch.get_default_dtype() == torch.bfloat16


def _build(kernel: Any, config: Any, *names: Any) -> Any:
    """Returns an instance of `kernel`, or None if that does not take such a layer."""
    with zen_platform.PATCH.applied(False):
        return kernel(config, *names) if kernel.is_supported()[0] and kernel.can_implement(config)[0] else None


def int8_kernel(ours: Any) -> Any:
    return _build(ZentorchInt8LinearKernel, ours.config, ours.layer_param_names) if _is_safe() else None


def int4_kernel(ours: Any, layer: Any, activations: str) -> Any:
    # zentorch reads only compressed-tensors' packing, and has int8 activations only for weights with no zero points.
    fits = getattr(getattr(layer, ours.w_q_name), "packed_dim", None) == 1
    if not _is_safe() or not fits or (activations != "float" and ours.config.zero_points):
        return None
    return _build(ZentorchWNA16LinearKernel, ours.config, ours.w_q_name, ours.w_s_name, ours.w_zp_name)


def takes_over(kernel: Any, layer: Any, ours: cpu_ops.PackedWeight) -> bool:
    """Lets the kernel pack the layer, and attaches it if its result for a random input agrees with ours."""
    if type(kernel) in _failed:
        return False
    x = torch.randn(3, ours.shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.bfloat16)
    expected = cpu_ops.linear(x, ours).float()
    try:
        with zen_platform.PATCH.applied(ours._quantizes_activations):
            kernel.process_weights_after_loading(layer)
        if (kernel.apply_weights(layer, x).float() - expected).norm() <= 0.03 * expected.norm():
            layer.cpu_ops = ZentorchLinear(kernel)
            return True
        reason = "it gave wrong numbers"
    except RuntimeError as error:
        reason = str(error)
    _failed.add(type(kernel))
    logger.warning("cpu-ops uses its own kernels in place of %s, since %s", type(kernel).__name__, reason)
    return False
