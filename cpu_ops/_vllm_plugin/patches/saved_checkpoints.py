"""Lets vLLM's usual loader read a checkpoint from `cpu-ops quantize`. Apply it with a function that maps its tensors.

A loader of our own would need a flag, and vLLM would give it a draft model's checkpoint too.
Way out: a quantisation method can change the tensors on their way from the files to the model.
"""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _mapping(stock: Callable[..., Any], convert: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, model_config, model: convert(stock(self, model_config, model), model_config)


PATCH = Patch({"vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights": _mapping})
