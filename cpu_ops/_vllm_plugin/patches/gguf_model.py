"""Lets a GGUF file be the model. Apply it with the module checkpoints/gguf/arguments.py.

vLLM looks for a config.json and a tokenizer beside the model, in several places, before it asks the platform or a
loader anything. Offline, it first looks the model's name up as that of a repository.
Way out: a plugin can resolve the name of a model.
"""

import functools
from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _configuring(stock: Callable[..., Any], gguf: Any) -> Callable[..., Any]:
    @functools.wraps(stock)
    def create_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        return gguf.configure(arguments, lambda: stock(arguments, *args, **kwargs))

    return create_config


def _leaving_gguf(stock: Callable[..., Any], gguf: Any) -> Callable[..., Any]:
    return lambda model, *args: model if gguf.names_a_file(str(model)) else stock(model, *args)


PATCH = Patch(
    {
        "vllm.engine.arg_utils:EngineArgs.create_engine_config": _configuring,
        "vllm.engine.arg_utils:EngineArgs.create_model_config": _configuring,
        "vllm.engine.arg_utils:get_model_path": _leaving_gguf,
    }
)
