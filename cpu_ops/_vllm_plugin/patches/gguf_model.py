"""Lets a GGUF file be the model. Apply it with a context manager that takes the engine's arguments and changes them.

vLLM looks for a config.json and a tokenizer beside the model, in several places, before it asks the platform or a
loader anything.
Way out: a plugin can resolve the name of a model.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _within(stock: Callable[..., Any], redirected: Callable[[Any], AbstractContextManager[None]]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def create_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        with redirected(arguments):
            return stock(arguments, *args, **kwargs)

    return create_config


PATCH = Patch({f"vllm.engine.arg_utils:EngineArgs.create_{x}_config": _within for x in ("engine", "model")})
