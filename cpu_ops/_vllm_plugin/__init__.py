"""The vLLM plugin. Each room imports only those below it, and any may import the modules beside this one.

    platform/      taking over, defaults, the table of what goes with what, the log
    worker/        the process, threads, memory, ranks, connectors
    runner/        the runner, with its replayer and sampler
    speculation/   drafting tokens, and verifying them
    checkpoints/   GGUF, quantised checkpoints, quantising at load
    layers/        linear, MoE, LoRA, attention, recurrent
    patches/       every change to vLLM

vLLM imports this module while it is still choosing its platform, so it must not import vLLM.
"""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

if TYPE_CHECKING:
    from vllm.config import ModelConfig

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A child of vLLM's logger has vLLM's handlers, level and format.
logger = logging.getLogger("vllm.cpu_ops")


def follows(*paths: str) -> Callable[[_Function], _Function]:
    """Marks a function that must keep in step with the source of these "module:name"s, for `make compare-vllm`."""
    return lambda function: function


def dtype_of(model: "ModelConfig") -> torch.dtype:
    """vLLM's type also allows a name such as "auto", which it has resolved before we see it."""
    return cast(torch.dtype, model.dtype)


class Wrapper:
    """Stands in for one of vLLM's objects, whose attributes show through."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)
