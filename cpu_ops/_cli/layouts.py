"""Time a model as one worker, as ranks and as replicas on this machine, and print the flags of the fastest."""

import argparse
import random
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from cpu_ops._cli.options import positive
from cpu_ops._cli.output import print_json, print_table
from cpu_ops._runtime import machine, threads
from cpu_ops._vllm_plugin.platform import activation

_MAX_START_SECONDS = 3600
_CAUSE = re.compile("cpu-ops cannot|Value error|ValueError:")  # In the log of a server that did not start


class Layout(NamedTuple):
    name: str
    flags: list[str]
    env: dict[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="as for `vllm serve`")
    parser.add_argument(
        "--flags", type=shlex.split, default=[], help="for every server, as in --flags='--dtype float32'"
    )
    parser.add_argument("--requests", type=positive, default=16, help="how many run at once (default: 16)")
    parser.add_argument("--prompt", type=positive, default=256, help="the tokens of each prompt (default: 256)")
    parser.add_argument("--output", type=positive, default=64, help="the tokens of each answer (default: 64)")
    parser.add_argument(
        "--parts", type=positive, help="into how many to cut the cores (default: one for each NUMA node)"
    )
    parser.add_argument("--rounds", type=positive, default=3)


def layouts_of(cpus: list[int], nodes: int, parts: int) -> Iterator[Layout]:
    """One worker, and each way to make the parts into replicas of several ranks. `cpus` are sorted by node."""
    if len(cpus) % parts != 0:
        raise ValueError(f"{len(cpus)} cores cannot be cut into {parts} equal parts")
    yield Layout("One worker", [], {})
    size = len(cpus) // parts
    groups = [cpus[first : first + size] for first in range(0, len(cpus), size)]
    placed = {
        "VLLM_CPU_OMP_THREADS_BIND": "|".join(",".join(map(str, group)) for group in groups),
        "CPU_VISIBLE_MEMORY_NODES": ",".join(str(machine.numa_node(group[0])) for group in groups),
    }
    env = {} if parts == nodes else placed  # vLLM gives each worker a node by itself.
    for ranks in (count for count in range(parts, 0, -1) if parts > 1 and parts % count == 0):
        counts = {"replicas": ("--data-parallel-size", parts // ranks), "ranks": ("--tensor-parallel-size", ranks)}
        used = {kind: (flag, count) for kind, (flag, count) in counts.items() if count > 1}
        name = " of ".join(f"{count} {kind}" for kind, (_, count) in used.items())
        yield Layout(name, [str(word) for pair in used.values() for word in pair], env)


def _tokens_a_second(server: Any, arguments: argparse.Namespace, draw: random.Random) -> float:
    prompts = [draw.choices(range(10, 250), k=arguments.prompt) for _ in range(arguments.requests)]
    options = {"max_tokens": arguments.output, "ignore_eos": True, "temperature": 0}
    with ThreadPoolExecutor(len(prompts)) as pool:
        start = time.perf_counter()
        list(pool.map(lambda prompt: server.post("/v1/completions", prompt=prompt, **options), prompts))
    return len(prompts) * arguments.output / (time.perf_counter() - start)


def _measure(layout: Layout, arguments: argparse.Namespace) -> dict[str, Any]:
    from cpu_ops._cli.timing.server import NO_SPECULATION, serve  # It needs psutil, which comes with vLLM.

    variables = [f"{name}={shlex.quote(value)}" for name, value in layout.env.items()]
    flags = [*arguments.flags, *layout.flags]
    row: dict[str, Any] = {
        "layout": layout.name,
        "command": " ".join([*variables, shlex.join(["vllm", "serve", arguments.model, *flags])]),
    }
    print(f"Starting and timing: {row['command']}", file=sys.stderr)
    draw, env = random.Random(0), layout.env | NO_SPECULATION
    with tempfile.TemporaryDirectory() as folder:
        try:
            with serve(
                arguments.model, flags, Path(folder, "log"), env=env, max_start_seconds=_MAX_START_SECONDS
            ) as server:
                _, *speeds = (_tokens_a_second(server, arguments, draw) for _ in range(1 + arguments.rounds))
        except (RuntimeError, OSError) as error:
            lines = str(error).strip().splitlines()
            return row | {"error": next(filter(_CAUSE.search, lines), lines[-1]).strip()}
    return row | {"tokens_a_second": median(speeds), "range": [min(speeds), max(speeds)]}


def run(arguments: argparse.Namespace) -> int:
    if reason := activation.reason_to_stand_aside(activation.this_host()):
        raise ValueError(f"layouts needs vLLM on cpu-ops, but {reason}")
    cpus, nodes = threads.by_numa_node(threads.by_l3_cache(machine.cores(machine.allowed_cpus()))[0])
    rows = [_measure(layout, arguments) for layout in list(layouts_of(cpus, nodes, arguments.parts or nodes))]
    if not (timed := [row for row in rows if "error" not in row]):
        raise ValueError(f"no layout could serve {arguments.model}: {rows[0]['error']}")
    best = max(timed, key=lambda row: row["tokens_a_second"])
    if arguments.json:
        print_json({"layouts": rows, "best": best["command"]})
        return 0
    cells = (
        row.get("error") or "{:.1f} ({:.1f} to {:.1f})".format(row["tokens_a_second"], *row["range"]) for row in rows
    )
    print_table(zip((row["layout"] for row in rows), cells, strict=True), ("Layout", "New tokens a second"), left=2)
    print(f"The fastest: {best['command']}")
    return 0
