"""Lets vLLM's LoRA layer for experts hold adapters for our layer. Apply it with the class that runs them.

It insists on one of vLLM's own MoE kernels, to which it would hand them.
Way out: the layer hands its adapters to the MoE method.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin import follows
from cpu_ops._vllm_plugin.patches.mechanism import Patch

_LAYER = "vllm.lora.layers.fused_moe:FusedMoEWithLoRA"


def _without_a_kernel(stock: Callable[..., None], adapters: type) -> Callable[..., None]:
    @follows("vllm.lora.layers.fused_moe:FusedMoEWithLoRA.__init__")
    def build(self: Any, base_layer: Any) -> None:
        with contextlib.suppress(RuntimeError):  # It looks for the kernel last, once it has set all else.
            stock(self, base_layer)

    return build


def _handing_over(stock: Callable[..., None], adapters: type) -> Callable[..., None]:
    @follows("vllm.lora.layers.fused_moe:FusedMoEWithLoRA.set_mapping")
    def set_mapping(self: Any, punica_wrapper: Any) -> None:
        self.punica_wrapper = punica_wrapper
        self.base_layer.routed_experts.cpu_ops.adapters = adapters(self)

    return set_mapping


PATCH = Patch({f"{_LAYER}.__init__": _without_a_kernel, f"{_LAYER}.set_mapping": _handing_over})
