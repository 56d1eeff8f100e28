"""Gives vLLM a folder in place of a GGUF model, and our loader to go with it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm import envs

from cpu_ops._vllm_plugin import refusal
from cpu_ops._vllm_plugin.checkpoints.gguf import LOAD_FORMAT, files, folder, hub, tokenizer


def names_a_file(model: str) -> bool:
    return hub.is_name(model) or model.lower().endswith(".gguf")


def configure(arguments: Any, create: Callable[[], Any]) -> Any:
    """Changes vLLM's EngineArgs, and then has `create` make a configuration of them."""
    name, paths = arguments.model, _find(arguments.model, arguments.revision, arguments)
    index = _redirect(arguments, paths) if paths else None
    _redirect_draft(arguments)
    try:
        config = create()
    except (OSError, ValueError) as error:
        if not paths and "gguf" in Path(name).name.lower() and not Path(name).exists() and not refusal.within(error):
            raise files.refusal(name, "name one of its GGUF types too, as in owner/name:Q4_K_M") from error
        raise
    if index and not arguments.skip_tokenizer_init:
        from vllm.tokenizers import cached_tokenizer_from_config

        loaded = cached_tokenizer_from_config(getattr(config, "model_config", config))
        try:
            tokenizer.check(loaded, index.expected)
        except ValueError as error:
            raise files.refusal(name, str(error)) from None
    return config


def _find(model: str, revision: str | None, arguments: Any) -> list[Path] | None:
    if hub.is_name(str(model)):
        return hub.download(str(model), revision, arguments.download_dir, arguments.hf_token)
    return files.find(Path(model))


def _prepare(paths: list[Path], wanted: folder.Wanted) -> Path:
    return folder.prepare(paths, Path(envs.VLLM_CACHE_ROOT, "cpu_ops_gguf"), wanted)


def _redirect(arguments: Any, paths: list[Path]) -> folder.Index:
    for flag, value in (("--load-format", arguments.load_format), ("--quantization", arguments.quantization)):
        if value not in (None, "auto", "gguf"):
            raise files.refusal(arguments.model, f"a GGUF model takes no {flag} {value}")
    if arguments.quantization_config:
        raise files.refusal(arguments.model, "a GGUF model takes no --quantization-config")
    takes_tokenizer = arguments.tokenizer in (None, arguments.model)
    wanted = folder.Wanted(takes_tokenizer and not arguments.skip_tokenizer_init, arguments.generation_config == "auto")
    index = folder.read_index(prepared := _prepare(paths, wanted))
    arguments.served_model_name = arguments.served_model_name or arguments.model
    arguments.model, arguments.load_format, arguments.quantization = str(prepared), LOAD_FORMAT, None
    if takes_tokenizer:
        arguments.tokenizer = str(prepared / folder.TOKENIZER) if wanted.tokenizer else None
    if arguments.dtype == "auto":  # vLLM would round a model in float32 to 16 bits.
        arguments.dtype = index.dtype
    return index


def _redirect_draft(arguments: Any) -> None:
    """vLLM loads a draft model as it does the target, unless it is told how."""
    spec = {key.replace("-", "_"): value for key, value in (arguments.speculative_config or {}).items()}
    model = arguments.spec_model or spec.get("model")
    if not model or "draft_load_config" in spec:
        return
    if paths := _find(model, spec.get("revision"), arguments):
        prepared = str(_prepare(paths, folder.Wanted(tokenizer=False, sampling=False)))
        arguments.spec_model = arguments.spec_model and prepared
        spec |= {"model": prepared} if "model" in spec else {}
    if paths or arguments.load_format == LOAD_FORMAT:
        how = {"load_format": LOAD_FORMAT if paths else "auto", "download_dir": arguments.download_dir}
        arguments.speculative_config = spec | {"draft_load_config": how}
