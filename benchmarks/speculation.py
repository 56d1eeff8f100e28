"""Times `vllm serve` on real prompts, with speculation and without, in turns. It checks that the answers are the same.

The chat and code prompts are MT-Bench's, from data/spec_bench/question.jsonl of hemingkx/Spec-Bench. The programs to
edit are those of jkoppel/QuixBugs.

python -m benchmarks.speculation --questions question.jsonl --quixbugs CHECKOUT --llama-cpp CHECKOUT
"""

import argparse
import contextlib
import functools
import json
import shlex
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer

from benchmarks import gguf_files
from cpu_ops._cli.timing.roofline import claim_cores
from cpu_ops._cli.timing.rounds import settle
from cpu_ops._cli.timing.server import Server, run, serve

CHAT = ("writing", "roleplay", "stem", "humanities")
EDIT = "This program has a bug in one line. Write out the whole program with that line corrected.\n\n```python\n{}\n```"
FLAGS = ["--dtype", "bfloat16", "--kv-cache-memory-bytes", str(1 << 30), "--max-model-len", "1024"]
PLAIN = "off"


class Workload(NamedTuple):
    prompts: list[str]
    requests: int = 1  # At a time.
    temperature: float = 0


def workloads(questions: Path, quixbugs: Path) -> dict[str, Workload]:
    rows = [json.loads(line) for line in questions.read_text(encoding="utf-8").splitlines()]
    first_turns = {kind: [x["turns"][0] for x in rows if x["category"] == kind] for kind in (*CHAT, "coding")}
    chat = [prompt for one_of_each in zip(*map(first_turns.get, CHAT), strict=True) for prompt in one_of_each]
    mixed = [prompt for one_of_each in zip(*first_turns.values(), strict=True) for prompt in one_of_each]
    files = sorted(x for x in (quixbugs / "python_programs").glob("*.py") if not x.stem.endswith("_test"))
    programs = [x.read_text(encoding="utf-8").split('"""')[0].strip() for x in files]
    return {
        "chat": Workload(chat),
        "code": Workload(first_turns["coding"]),
        "editing": Workload([EDIT.format(program) for program in programs if len(program) > 400]),
        "noise": Workload(chat, temperature=2),  # At this temperature the text is next to random, and drafts fail.
        **{str(requests): Workload(mixed, requests) for requests in (4, 16, 64)},
    }


def decode(server: Server, prompts: list[list[int]], **options: Any) -> tuple[list[str], float]:
    """Sends requests together. Returns their texts, and the tokens a second once the last prefill has ended."""

    def answer(seed: int, prompt: list[int]) -> tuple[str, dict[float, int]]:
        """Returns the text, and how many tokens had come at each time. llama.cpp counts them only at the end."""
        stream = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        with server.open("/v1/completions", prompt=prompt, seed=seed, **stream, **options) as response:
            pieces = {time.perf_counter(): json.loads(line[5:]) for line in response if line.startswith(b"data: {")}
        text = "".join(choice["text"] for piece in pieces.values() for choice in piece["choices"])
        return text, {
            at: piece["usage"]["completion_tokens"] if "usage" in piece else 1 for at, piece in pieces.items()
        }

    with ThreadPoolExecutor(len(prompts)) as pool:
        texts, counts = zip(*pool.map(answer, range(len(prompts)), prompts), strict=True)
    start, end = max(map(min, counts)), max(map(max, counts))
    tokens = sum(max(count.values()) - max(n for at, n in count.items() if at <= start) for count in counts)
    return list(texts), tokens / (end - start)


@contextlib.contextmanager
def servers(arguments: argparse.Namespace) -> Iterator[dict[str, Server]]:
    with contextlib.ExitStack() as stack:
        logs, started = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for mode in (PLAIN, *arguments.modes):
            server = serve(arguments.model, FLAGS, logs / mode, env={"CPU_OPS_SPECULATE": mode})
            started[mode] = stack.enter_context(server)
        if arguments.draft:
            draft = {"method": "draft_model", "model": arguments.draft, "num_speculative_tokens": 3}
            server = serve(arguments.model, [*FLAGS, "--speculative-config", json.dumps(draft)], logs / "draft")
            started["A draft model"] = stack.enter_context(server)
        for name, flags in llama_cpp_flags(arguments).items():
            program = [arguments.llama_cpp / "build/bin/llama-server", "--threads", torch.get_num_threads()]
            command = shlex.join(map(str, [*program, "--ctx-size", 1024, "--parallel", 1, *flags]))
            started[name] = stack.enter_context(run(command, "model loaded", logs / name))
        yield started


def llama_cpp_flags(arguments: argparse.Namespace) -> dict[str, list[object]]:
    """Its drafters are the same as ours: n-grams, and the model in 4 bits."""
    if not arguments.llama_cpp:
        return {}
    file = functools.partial(gguf_files.make, arguments.llama_cpp, arguments.model)
    plain: list[object] = ["--model", file("F16")]
    drafters = ["--spec-type", "ngram-simple,draft-simple", "--model-draft", file("Q4_0")]
    return {"llama.cpp": plain, "llama.cpp, speculating": [*plain, *drafters]}


def measure(started: dict[str, Server], workload: Workload, arguments: argparse.Namespace) -> dict[str, str]:
    """Each round has new prompts, which every server gets in turn."""
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    speeds: dict[str, list[float]] = {}
    names = [name for name in started if workload.requests == 1 or not name.startswith("llama.cpp")]
    options = {"temperature": workload.temperature, "top_k": 0, "top_p": 1, "min_p": 0}
    end = time.monotonic() + arguments.seconds
    for turn in range(arguments.rounds):
        places = range(turn * workload.requests, (turn + 1) * workload.requests)
        chats = [[{"role": "user", "content": workload.prompts[i % len(workload.prompts)]}] for i in places]
        prompts, texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"], {}
        for name in names[:: -1 if turn % 2 else 1]:
            settle()
            texts[name], speed = decode(started[name], prompts, max_tokens=arguments.tokens, **options)
            speeds.setdefault(name, []).append(speed)
        if wrong := [name for name in names if texts[name] != texts[PLAIN] and not name.startswith("llama.cpp")]:
            raise RuntimeError(f"the answers of {wrong} differ from those without speculation")
        if time.monotonic() > end:
            break
    cells = {PLAIN: f"{statistics.geometric_mean(speeds[PLAIN]):.3g}"}
    for name in names[1:]:
        ratios = [x / plain for x, plain in zip(speeds[name], speeds[PLAIN], strict=True)]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        cells[name] = f"{statistics.geometric_mean(ratios):.2f}{spread}"
    return {"Rounds": str(len(speeds[PLAIN]))} | cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--questions", type=Path, required=True, metavar="FILE")
    parser.add_argument("--quixbugs", type=Path, required=True, metavar="CHECKOUT")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--modes", nargs="+", default=["auto"], help="values of CPU_OPS_SPECULATE")
    parser.add_argument("--draft", metavar="MODEL", help="also time this draft model, through --speculative-config")
    parser.add_argument("--llama-cpp", type=Path, metavar="CHECKOUT", help="with llama-server and llama-quantize")
    parser.add_argument("--only", nargs="+", metavar="WORK", help="chat, code, editing, noise, 4, 16 or 64")
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=120, help="after which a workload gets no more rounds")
    arguments = parser.parse_args()
    every = workloads(arguments.questions, arguments.quixbugs)
    chosen = {name: every[name] for name in arguments.only or every}

    claim_cores()
    with servers(arguments) as started:
        for server in started.values():
            decode(server, [[100]], max_tokens=8)
        columns = ["Rounds", *started]
        print(f"Tokens a second with speculation {PLAIN}, and the others' speeds over that\n")
        print(f"| Work | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
        for name, workload in chosen.items():
            cells = measure(started, workload, arguments)
            print(f"| {name} | {' | '.join(cells.get(column, '') for column in columns)} |", flush=True)


if __name__ == "__main__":
    main()
