"""Lets us choose the method of each MoE layer as it is built.

Apply it with `choose(layer, stock_choice)`, which returns the method. Calling `stock_choice()` gives vLLM's own.
"""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target


def _ask(stock: Callable[..., Any], choose: Callable[[Any, Callable[[], Any]], Any]) -> Callable[..., Any]:
    return lambda layer, *args: choose(layer, lambda: stock(layer, *args))


PATCH = Patch(
    reason="Registering a subclass of RoutedExperts would miss the subclasses that gpt-oss and the Transformers back "
    "end use, because vLLM looks replacements up by the exact class name.",
    way_out="A replacement that is registered for a layer also applies to its subclasses.",
    targets=[
        Target(
            "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts._get_quant_method",
            "self, prefix, quant_config, moe_config",
            _ask,
        )
    ],
)
