"""The boards that compare `cpu_ops.optimize` with our own server: generating, embedding and reranking."""

import functools
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import cpu_ops
from benchmarks.scoreboard import vllm_server
from benchmarks.scoreboard.embeddings import passages
from benchmarks.scoreboard.report import OURS, Board
from cpu_ops._cli.timing.rounds import Figures, settle, take_turns
from cpu_ops._cli.timing.server import NO_SPECULATION, serve

_PROMPT, _OUTPUT = 32, 128
_TEXTS, _CLIENTS = 256, 16
_QUERY = "How does Python look up an attribute?"


def _rate(count: int, work: Callable[[], object]) -> float:
    settle()
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)


def measure_generating(name: str, rounds: int) -> Board:
    """New tokens a second, in bfloat16, with the time of the prompts included."""
    from transformers import AutoModelForCausalLM

    model = cpu_ops.optimize(AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16))
    model.generation_config.eos_token_id = None

    def figures(generate: Callable[[Any], object]) -> Figures:
        return {
            f"{title} of {_PROMPT} tokens, {_OUTPUT} out": _rate(
                rows * _OUTPUT, functools.partial(generate, torch.randint(100, 10000, (rows, _PROMPT)))
            )
            for title, rows in (("One prompt", 1), ("Eight prompts", 8))
        }

    flags = [*vllm_server.FLAGS, "--dtype", "bfloat16"]
    with tempfile.TemporaryDirectory() as folder, serve(name, flags, Path(folder, "log"), env=NO_SPECULATION) as server:
        options = {"max_tokens": _OUTPUT, "ignore_eos": True, "temperature": 0}
        contestants = {
            f"{OURS}, generate": lambda x: model.generate(x, max_new_tokens=_OUTPUT, do_sample=False),
            "Our server": lambda x: server.post("/v1/completions", prompt=x.tolist(), **options),
        }
        return _take_turns({who: functools.partial(figures, run) for who, run in contestants.items()}, rounds)


def measure_serving(name: str, rounds: int) -> Board:
    """Texts a second, in float32, with tokenising included. Each of the server's clients sends its share at once."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts, reranks = passages()[:_TEXTS], name.startswith("cross-encoder")
    model = cpu_ops.optimize((CrossEncoder if reranks else SentenceTransformer)(name, device="cpu"))

    def compute() -> None:
        model.predict([(_QUERY, text) for text in texts]) if reranks else model.encode(texts)

    with tempfile.TemporaryDirectory() as folder, serve(name, ["--dtype", "float32"], Path(folder, "log")) as server:

        def request(client: int) -> None:
            share = texts[client::_CLIENTS]
            if reranks:
                server.post("/v1/rerank", query=_QUERY, documents=share)
            else:
                server.post("/v1/embeddings", input=share, encoding_format="base64", truncate_prompt_tokens=-1)

        def load() -> None:
            with ThreadPoolExecutor(_CLIENTS) as pool:
                list(pool.map(request, range(_CLIENTS)))

        def figures(work: Callable[[], None]) -> Figures:
            return {f"{_TEXTS} texts": _rate(_TEXTS, work)}

        contestants = {f"{OURS}, vllm serve": load, "Our library, in sentence-transformers": compute}
        return _take_turns({who: functools.partial(figures, work) for who, work in contestants.items()}, rounds)


def _take_turns(contestants: dict[str, Any], rounds: int) -> Board:
    for warm_up in contestants.values():
        warm_up()
    return take_turns(contestants, rounds)
