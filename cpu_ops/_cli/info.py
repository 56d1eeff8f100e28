"""Show the CPU, the kernels chosen for it, and whether vLLM will use them."""

import argparse
import importlib.metadata
import platform
from typing import Any

import torch

import cpu_ops
from cpu_ops import _providers
from cpu_ops._cli.output import print_json, print_table
from cpu_ops._runtime import machine as _machine
from cpu_ops._runtime.library import ops
from cpu_ops._vllm_plugin import activation


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _facts() -> dict[str, Any]:
    l1, l2 = ops._cache_sizes()
    reason = activation.reason_to_stand_aside(activation.this_host())
    return {
        "cpu": _machine.cpu_name(),
        "architecture": platform.machine(),
        "cores": len(_machine.cores(_machine.allowed_cpus())),
        "threads": torch.get_num_threads(),
        "caches": {"l1": l1, "l2": l2, "l3": _machine.last_level_cache(_machine.process_cpus()) or None},
        "isa": cpu_ops.active_isa(),
        "available_isas": cpu_ops.available_isas(),
        "provider": _providers.active(),
        "versions": {"python": platform.python_version()}
        | {name: _version(name) for name in ("cpu-ops", "torch", "vllm", "zentorch")},
        "vllm": {"active": reason is None, "reason": reason},
    }


def run(arguments: argparse.Namespace) -> int:
    facts = _facts()
    if arguments.json:
        print_json(facts)
        return 0
    caches = (f"{name.upper()} {size >> 10:,} KiB" for name, size in facts["caches"].items() if size)
    print_table(
        [
            ("CPU", f"{facts['cpu']} ({facts['architecture']})"),
            ("Cores", f"{facts['cores']}, with {facts['threads']} threads in torch"),
            ("Caches", ", ".join(caches)),
            ("ISA", f"{facts['isa']} (of {', '.join(facts['available_isas'])})"),
            ("Provider", facts["provider"]),
            (
                "Versions",
                ", ".join(f"{name} {version}" for name, version in facts["versions"].items() if version),
            ),
            (
                "vLLM",
                "will use cpu-ops" if facts["vllm"]["active"] else f"will not use cpu-ops: {facts['vllm']['reason']}",
            ),
        ]
    )
    return 0
