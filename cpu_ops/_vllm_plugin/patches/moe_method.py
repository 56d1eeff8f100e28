"""Lets us choose the method of each MoE layer as it is built, and override parts of it.

Apply it with `choose(layer, stock_choice)`, which returns the method. Calling `stock_choice()` gives vLLM's own.
Registering a subclass of RoutedExperts would miss the subclasses that gpt-oss and the Transformers back end use,
because vLLM looks replacements up by the exact class name.
Way out: a replacement that is registered for a layer also applies to its subclasses.
"""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _ask(stock: Callable[..., Any], choose: Callable[[Any, Callable[[], Any]], Any]) -> Callable[..., Any]:
    return lambda layer, *args: choose(layer, lambda: stock(layer, *args))


PATCH = Patch({"vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts._get_quant_method": _ask})


def override(method: Any, overrides: type) -> None:
    """Moves one of vLLM's methods to a subclass that has the members of `overrides`.

    That keeps the name, because vLLM's loaders tell layouts apart by it. The members are copied and not inherited,
    because Python does not let an existing object change to a class with a second base.
    """
    members = {name: x for name, x in vars(overrides).items() if not name.startswith("_")}
    method.__class__ = type(type(method).__name__, (type(method),), members)
