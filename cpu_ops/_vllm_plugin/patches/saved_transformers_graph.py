"""Lets vLLM save the compiled graph of a model that runs on its Transformers back end, such as Llama or Qwen2."""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target


def _allow_saving(stock: Callable[..., Any]) -> Callable[..., Any]:
    def support_torch_compile(**options: Any) -> Any:
        return stock(**options | {"use_aot_compile": not options["is_encoder"]})

    return support_torch_compile


PATCH = Patch(
    reason="The Transformers back end turns ahead-of-time compilation off, so every start traces the model again. "
    "vLLM's own classes for the same models are saved, but they round differently.",
    way_out="The back end stops passing `use_aot_compile=False`.",
    targets=[
        Target(
            "vllm.model_executor.models.transformers.base:support_torch_compile",
            "cls, dynamic_arg_dims, mark_unbacked_dims, enable_if, is_encoder, use_aot_compile",
            _allow_saving,
        )
    ],
)
