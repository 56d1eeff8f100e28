"""Corrects the available memory that vLLM checks the KV cache against. Apply it with a function that reads it.

vLLM refuses a cache that would fit, because it counts a cgroup's page cache as used and looks at only one NUMA node.
Way out: the worker asks the platform how much memory is available.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _with_our_reading(stock: Callable[[int], Any], available: Callable[[], int]) -> Callable[..., Any]:
    return lambda node_id=0: dataclasses.replace(stock(node_id), available_memory=available())


PATCH = Patch({"vllm.v1.worker.cpu_worker:get_memory_node_info": _with_our_reading})
