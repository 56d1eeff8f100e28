"""What we add to vLLM's HTTP server: tool calls, a metric that names us, and a last line with a request to try."""

import json
import shlex
from typing import Any

from prometheus_client import Gauge
from vllm import envs

import cpu_ops
from cpu_ops import _providers
from cpu_ops._runtime.library import commit
from cpu_ops._vllm_plugin import dtype_of, logger
from cpu_ops._vllm_plugin.platform import tools


async def prepare(engine: Any, args: Any) -> None:
    """Called once the engine runs, and before the routes are made."""
    if "generate" in await engine.get_supported_tasks():
        tools.turn_on(args, engine)
    labels = {
        "version": cpu_ops.__version__,
        "commit": commit(),
        "isa": cpu_ops.active_isa(),
        "provider": _providers.for_packing(dtype_of(engine.model_config)),
    }
    # Several API servers may share the metrics, and an `Info` cannot be shared.
    Gauge("cpu_ops_info", "What runs the model", labels, multiprocess_mode="max").labels(**labels).set(1)


async def announce(state: Any) -> None:
    """Called once the server listens."""
    if (engine := state.engine_client) is None:
        return
    args = state.args
    host = {None: "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(args.host, args.host)
    address = "localhost" if args.uds else f"[{host}]:{args.port}" if ":" in host else f"{host}:{args.port}"
    route, options = _example(engine, await engine.get_supported_tasks(), args)
    words = ["curl", f"{'https' if args.ssl_certfile else 'http'}://{address}{route}", *options]
    words += ["--unix-socket", args.uds] if args.uds else []
    key = ' -H "Authorization: Bearer $KEY"' if args.api_key or envs.VLLM_API_KEY else ""
    logger.info("Ready. Try: %s%s", shlex.join(words), key)


def _example(engine: Any, tasks: Any, args: Any) -> tuple[str, list[str]]:
    """A route that this model serves, and curl's options for a request to it."""

    def body(**fields: Any) -> list[str]:
        return ["-H", "Content-Type: application/json", "-d", json.dumps(fields)]

    question, tokenizer = "What is the capital of France?", engine.renderer.tokenizer
    if "transcription" in tasks:
        return "/v1/audio/transcriptions", ["-F", "file=@speech.wav"]
    if tokenizer is None:
        return "/v1/models", []
    if "generate" in tasks and (args.chat_template or getattr(tokenizer, "chat_template", None)):
        return "/v1/chat/completions", body(messages=[{"role": "user", "content": question}], max_tokens=64)
    if "generate" in tasks:
        return "/v1/completions", body(prompt="The capital of France is", max_tokens=16)
    if "embed" in tasks:
        return "/v1/embeddings", body(input=question)
    if "classify" in tasks and engine.model_config.hf_config.num_labels == 1:
        return "/v1/rerank", body(query=question, documents=["Paris is the capital.", "Cats purr."])
    return ("/classify", body(input=question)) if "classify" in tasks else ("/v1/models", [])
