"""Gives vLLM a folder in place of a GGUF model, and our loader to go with it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm import envs

from cpu_ops._vllm_plugin import refusals
from cpu_ops._vllm_plugin.gguf import LOAD_FORMAT, files
from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target


def _redirect(arguments: Any) -> None:
    paths = files.find(arguments.model, arguments.revision, arguments.download_dir)
    if paths is None:
        return
    from cpu_ops._vllm_plugin.gguf import folder  # It imports much of Transformers.

    for flag, value in (("--load-format", arguments.load_format), ("--quantization", arguments.quantization)):
        if value not in (None, "auto", "gguf"):
            raise files.refusal(arguments.model, f"a GGUF model takes no {flag} {value}")
    if arguments.quantization_config:
        raise files.refusal(arguments.model, "a GGUF model takes no --quantization-config")
    if arguments.tokenizer == arguments.model:
        arguments.tokenizer = None
    with_tokenizer = not (arguments.tokenizer or arguments.skip_tokenizer_init)
    prepared = folder.prepare(paths, Path(envs.VLLM_CACHE_ROOT, "cpu_ops_gguf"), with_tokenizer=with_tokenizer)
    arguments.served_model_name = arguments.served_model_name or arguments.model
    arguments.model, arguments.load_format, arguments.quantization = str(prepared), LOAD_FORMAT, None


def _with_gguf(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def create_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        _redirect(arguments)
        try:
            return stock(arguments, *args, **kwargs)
        except (OSError, ValueError) as error:
            path = Path(arguments.model)
            if "gguf" in path.name.lower() and not path.exists() and not refusals.find(error):
                reason = "name one of its GGUF types too, as in owner/name:Q4_K_M"
                raise files.refusal(arguments.model, reason) from error
            raise

    return create_config


PATCH = Patch(
    reason="vLLM looks for a config.json and a tokenizer beside the model, in several places, before it asks the "
    "platform or a loader anything.",
    way_out="A plugin can resolve the name of a model.",
    targets=[
        Target("vllm.engine.arg_utils:EngineArgs.create_engine_config", "self, usage_context, headless", _with_gguf),
        Target("vllm.engine.arg_utils:EngineArgs.create_model_config", "self", _with_gguf),
    ],
)
