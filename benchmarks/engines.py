"""Times vLLM engines with different options, in tokens a second for one prompt and for decoding after it.

python -m benchmarks.engines --engine bfloat16 '{}' --engine float32 '{"dtype": "float32"}'

The JSON holds arguments of `vllm.LLM`. It may also hold "python", a shell command that runs the interpreter of another
environment. A peer is any shell command that follows the protocol in benchmarks/turns.py. All of them take turns.
"""

import argparse
import json
import os
import shlex
import sys
import time
from typing import Any

from benchmarks.server import LOOPBACK_ONLY, NO_SPECULATION
from benchmarks.turns import answer_turns, compare

DEFAULTS: dict[str, Any] = {"enable_prefix_caching": False, "kv_cache_memory_bytes": 1 << 28, "max_model_len": 1024}


def _run_contestant(options: dict[str, Any], prompt: int, steps: int) -> None:
    os.environ.update(LOOPBACK_ONLY | NO_SPECULATION, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    import vllm

    llm = vllm.LLM(**DEFAULTS | options)

    def seconds(length: int, tokens: int) -> float:
        sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        start = time.perf_counter()
        llm.generate({"prompt_token_ids": list(range(100, 100 + length))}, sampling, use_tqdm=False)
        return time.perf_counter() - start

    seconds(8, 3)
    answer_turns(
        lambda: {"prefill": prompt / seconds(prompt, 1), "decode": steps / (seconds(8, steps + 1) - seconds(8, 1))}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", nargs=2, action="append", metavar=("NAME", "JSON"), default=[])
    parser.add_argument("--peer", nargs=2, action="append", metavar=("NAME", "COMMAND"), default=[])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--contest", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contest:
        _run_contestant(json.loads(arguments.contest), arguments.prompt, arguments.steps)
        return

    commands = {}
    for name, text in arguments.engine:
        options = {"model": arguments.model} | json.loads(text)
        python = options.pop("python", shlex.quote(sys.executable))
        flags = ["--contest", json.dumps(options), "--prompt", str(arguments.prompt), "--steps", str(arguments.steps)]
        commands[name] = f"{python} -m benchmarks.engines {shlex.join(flags)}"
    compare(commands | dict(arguments.peer), arguments.rounds)


if __name__ == "__main__":
    main()
