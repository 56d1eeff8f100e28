"""Keeps vLLM from packing the layers that we pack. Apply it with a function that is true of those layers."""

from collections.abc import Callable

from torch import nn

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target

_LAYERS, _NAME = "vllm.model_executor.layers", "dispatch_cpu_unquantized_gemm"
_Dispatch = Callable[[nn.Module, bool], None]


def _skip_ours(stock: _Dispatch, is_ours: Callable[[nn.Module], bool]) -> _Dispatch:
    def dispatch_cpu_unquantized_gemm(layer: nn.Module, remove_weight: bool) -> None:
        if not is_ours(layer):
            stock(layer, remove_weight)

    return dispatch_cpu_unquantized_gemm


PATCH = Patch(
    reason="As a model loads, vLLM's CPU build packs each unquantised layer for oneDNN and drops its weight, before "
    "we can pack it. Registering our own linear layers would miss some twenty subclasses of vLLM's.",
    way_out="A platform can supply the method of unquantised layers.",
    targets=[
        # vLLM 0.35 imports the function into this module by name. 0.34 looks it up in `utils` on each call.
        Target(f"{_LAYERS}.vocab_parallel_embedding:{_NAME}", "layer, remove_weight", _skip_ours, only_in="0.35"),
        Target(f"{_LAYERS}.utils:{_NAME}", "layer, remove_weight", _skip_ours),
    ],
)
