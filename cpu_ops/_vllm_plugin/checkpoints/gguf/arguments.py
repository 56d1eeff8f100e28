"""Gives vLLM a folder in place of a GGUF model, and our loader to go with it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm import envs

from cpu_ops._vllm_plugin import refusal
from cpu_ops._vllm_plugin.checkpoints.gguf import LOAD_FORMAT, files


@contextlib.contextmanager
def redirected(arguments: Any) -> Iterator[None]:
    """Takes vLLM's EngineArgs, while it makes a configuration of them."""
    paths = files.find(arguments.model, arguments.revision, arguments.download_dir)
    if paths is not None:
        _redirect(arguments, paths)
    try:
        yield
    except (OSError, ValueError) as error:
        path = Path(arguments.model)
        if "gguf" in path.name.lower() and not path.exists() and not refusal.within(error):
            raise files.refusal(arguments.model, "name one of its GGUF types too, as in owner/name:Q4_K_M") from error
        raise


def _redirect(arguments: Any, paths: list[Path]) -> None:
    from cpu_ops._vllm_plugin.checkpoints.gguf import folder  # It imports much of Transformers.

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
