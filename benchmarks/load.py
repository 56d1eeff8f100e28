"""Puts a server under load, and reports failures, memory, and whether the load changed any greedy answer.

It sends 100 requests of 128 tokens in and 32 out, and then 1,000 mixed ones, some of which hang up early. The tests
use this module too.
"""

import argparse
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from cpu_ops._cli.timing.server import Server, serve

CLIENTS = 100
COMPARED = 25

Request = dict[str, Any]


@dataclass
class Outcome:
    failures: list[str] = field(default_factory=list)
    # The total over the server's processes, after every 100 requests.
    resident_mb: list[int] = field(default_factory=list)
    compared: int = 0  # Greedy requests that were sent again, alone.
    differing: int = 0  # Those of them whose tokens or logprobs changed.


def _greedy(draw: random.Random, vocabulary: int, prompt: int, tokens: int) -> Request:
    options = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    ids = [draw.randrange(3, vocabulary) for _ in range(prompt)]
    return {"prompt": ids, "max_tokens": tokens, "return_tokens_as_token_ids": True, **options}


def even_crowd(draw: random.Random, vocabulary: int) -> list[Request]:
    return [_greedy(draw, vocabulary, 128, 32) for _ in range(100)]


def mixed_crowd(draw: random.Random, vocabulary: int) -> list[Request]:
    """Greedy, sampled and streaming requests of many lengths. The streaming ones hang up after their first token."""
    kinds: list[Request] = [{}, {}, {"temperature": 0.8, "top_p": 0.9}, {"temperature": 1, "n": 2}, {"stream": True}]
    return [
        _greedy(draw, vocabulary, int(300 ** draw.random()), draw.randint(1, 32)) | draw.choice(kinds)
        for _ in range(1000)
    ]


def _ask(server: Server, request: Request) -> Any:
    if request.get("stream"):
        with server.open("/v1/completions", **request) as response:
            return response.readline()
    choices = server.post("/v1/completions", **request)["choices"]
    if any(len(choice["token_ids"]) != request["max_tokens"] for choice in choices):
        raise RuntimeError(f"a reply was cut short: {choices}")
    return choices[0]["token_ids"], choices[0]["logprobs"]["token_logprobs"]


def run(server: Server, requests: list[Request]) -> Outcome:
    outcome, root = Outcome(), psutil.Process(server.pid)
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = [pool.submit(_ask, server, request) for request in requests]
        for i, reply in enumerate(replies, 1):
            if error := reply.exception():
                outcome.failures.append(repr(error))
            if i % 100 == 0:
                outcome.resident_mb.append(sum(p.memory_info().rss for p in (root, *root.children(True))) >> 20)
    greedy = [i for i, request in enumerate(requests) if request["temperature"] == 0 and "stream" not in request]
    for i in greedy[:: max(1, len(greedy) // COMPARED)]:
        outcome.compared += 1
        outcome.differing += replies[i].exception() is not None or _ask(server, requests[i]) != replies[i].result()
    return outcome


def preemptions(server: Server) -> int:
    with server.open("/metrics") as response:
        counts = re.findall(r"^vllm:num_preemptions_total\S* (\S+)$", response.read().decode(), re.MULTILINE)
    return int(sum(map(float, counts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    flags = ["--kv-cache-memory-bytes", str(1 << 27), "--max-model-len", "512", "--no-enable-prefix-caching"]
    with serve(model, flags, Path(tempfile.mkdtemp(prefix="cpu-ops-load-"), "server.log")) as server:
        for crowd in (even_crowd, mixed_crowd):
            start = time.monotonic()
            outcome = run(server, crowd(random.Random(0), 30000))
            print(f"{outcome}, {preemptions(server)} preemptions so far, {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
