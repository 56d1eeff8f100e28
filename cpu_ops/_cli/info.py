"""Show the CPU, the kernels chosen for it, and whether vLLM will use them."""

import argparse
import importlib.metadata
import platform
from typing import Any

import torch

import cpu_ops
from cpu_ops import _providers
from cpu_ops._cli.output import print_json, print_table
from cpu_ops._runtime import machine, threads
from cpu_ops._runtime.library import commit, ops
from cpu_ops._vllm_plugin.platform import activation


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _report() -> dict[str, Any]:
    cpus = threads.pool_cpus()
    l1, l2 = ops._cache_sizes()
    reason = activation.reason_to_stand_aside(activation.this_host())
    return {
        "cpu": machine.cpu_name(),
        "architecture": platform.machine(),
        "cores": len(machine.cores(cpus)),
        "threads": torch.get_num_threads(),
        "caches": {"l1": l1, "l2": l2, "l3": machine.cache_bytes(3, cpus) or None},
        "isa": cpu_ops.active_isa(),
        "available_isas": cpu_ops.available_isas(),
        "tuning": ops._tuning_name(),
        "provider": _providers.active(),
        "commit": commit(),
        "versions": {"python": platform.python_version()}
        | {name: _version(name) for name in ("cpu-ops", "torch", "vllm", "zentorch")},
        "vllm": {"active": reason is None, "reason": reason},
    }


def run(arguments: argparse.Namespace) -> int:
    report = _report()
    if arguments.json:
        print_json(report)
        return 0
    caches = (f"{name.upper()} {size >> 10:,} KiB" for name, size in report["caches"].items() if size)
    print_table(
        [
            ("CPU", f"{report['cpu']} ({report['architecture']})"),
            ("Cores", f"{report['cores']}, with {report['threads']} threads in torch"),
            ("Caches", ", ".join(caches)),
            ("ISA", f"{report['isa']} (of {', '.join(report['available_isas'])})"),
            ("Tuning", report["tuning"]),
            ("Provider", report["provider"]),
            ("Commit", report["commit"]),
            (
                "Versions",
                ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version),
            ),
            (
                "vLLM",
                "will use cpu-ops" if report["vllm"]["active"] else f"will not use cpu-ops: {report['vllm']['reason']}",
            ),
        ]
    )
    return 0
