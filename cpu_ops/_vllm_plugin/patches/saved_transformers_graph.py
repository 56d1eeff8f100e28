"""Lets vLLM save the compiled graph of a model that runs on its Transformers back end, such as Llama or Qwen2.

That back end turns ahead-of-time compilation off, so every start traces the model again. vLLM's own classes for the
same models are saved, but they round differently.
Way out: the back end stops passing `use_aot_compile=False`.
"""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _allow_saving(stock: Callable[..., Any]) -> Callable[..., Any]:
    return lambda **options: stock(**options | {"use_aot_compile": not options["is_encoder"]})


PATCH = Patch({"vllm.model_executor.models.transformers.base:support_torch_compile": _allow_saving})
