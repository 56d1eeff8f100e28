"""Builds the simulator, and turns its account of one layer into that of a whole step."""

import functools
import json
import subprocess
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from benchmarks.instructions.machines import output
from benchmarks.scoreboard.workloads import head_size_of
from cpu_ops import active_isa

_SOURCES = Path(__file__).parent
_BUILD = _SOURCES.parents[1] / "build/simulator"


@dataclass(frozen=True)
class Hardware:
    """As in machine.h. Each core computes as fast as one of this machine's."""

    cores: int
    nodes: int
    core_bandwidth: float
    node_bandwidth: float
    barrier_seconds: float


@functools.cache
def program() -> Path:
    settings = ("-DCMAKE_BUILD_TYPE=Release", f"-DCPU_OPS_ISAS={';'.join({'portable': 0, active_isa(): 0})}")
    output("cmake", "-S", _SOURCES, "-B", _BUILD, "-G", "Ninja", *settings)
    output("cmake", "--build", _BUILD)
    return _BUILD / "simulator"


def predict(hardware: Hardware, config: Any, requests: int, context: int) -> dict[str, float]:
    """The kernels' part of a decode step: the fields of machine.h's Account, summed over the layers and the head."""
    heads = config.num_attention_heads, config.num_key_value_heads, head_size_of(config)
    work = config.hidden_size, config.intermediate_size, *heads, config.vocab_size, requests, context
    text = " ".join(map(str, (*astuple(hardware), *work)))
    lines = subprocess.run([program()], input=text, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    ops = {account.pop("op"): account for account in map(json.loads, lines)}
    head = ops.pop("head")
    return {field: head[field] + config.num_hidden_layers * sum(op[field] for op in ops.values()) for field in head}
