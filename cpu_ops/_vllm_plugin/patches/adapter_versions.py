"""Keeps the prefix cache from giving an adapter the blocks that were computed with its earlier weights.

vLLM tells adapters apart by name and path alone. Both stay the same when its files are replaced and loaded again.
Way out: the keys of blocks change with each load of an adapter.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch

_changes: Counter[int] = Counter()  # How often each adapter's id has been loaded or removed.
_versions: dict[tuple[str, ...], dict[tuple[int, int], int]] = defaultdict(dict)  # Numbered in their order.


def _counting(stock: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(stock)  # The engine decodes a call's arguments by its signature.
    def change(self: Any, adapter: Any) -> bool:
        _changes[getattr(adapter, "lora_int_id", adapter)] += 1
        return stock(self, adapter)

    return change


def _with_version(stock: Callable[[Any], list[tuple[str, ...]]]) -> Callable[[Any], list[tuple[str, ...]]]:
    def keys(request: Any) -> list[tuple[str, ...]]:
        if not (adapter := request.lora_request):
            return stock(request)
        [key] = stock(request)
        known = _versions[key]
        version = known.setdefault((adapter.lora_int_id, _changes[adapter.lora_int_id]), len(known))
        # The first keeps vLLM's key, which a router in front of several servers may work out for itself.
        return [(*key[:-1], f"{key[-1]}#{version}") if version else key]

    return keys


PATCH = Patch(
    {
        "vllm.v1.engine.core:EngineCore.add_lora": _counting,
        "vllm.v1.engine.core:EngineCore.remove_lora": _counting,
        "vllm.v1.core.kv_cache_utils:_gen_lora_extra_hash_keys": _with_version,
    }
)
