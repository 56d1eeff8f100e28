"""Keeps where a model lies out of the key of its compiled graph, so that a copy of the model finds the same graph.

The key still has its configuration, and runner/fingerprint.py adds all that the graph takes from its weights.
Way out: vLLM leaves these fields out itself.
"""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch

_LOCATIONS = ("model", "model_weights", "revision", "code_revision", "generation_config")


def _without_locations(stock: Callable[..., Any]) -> Callable[..., Any]:
    return lambda config: {name: x for name, x in stock(config).items() if name not in _LOCATIONS}


PATCH = Patch({"vllm.config:ModelConfig.compile_factors": _without_locations})
