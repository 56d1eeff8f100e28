"""Check every kernel that serving uses against a reference, on each ISA that this CPU has."""

import argparse
import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import cpu_ops
from cpu_ops import _providers
from cpu_ops._cli.checks import NATIVE_CHECKS, PROVIDER_CHECKS, Check
from cpu_ops._cli.output import dtype_name, print_json, print_table, progress
from cpu_ops._runtime.library import use_isa


class _Job(NamedTuple):
    provider: str
    isa: str
    op: str
    check: Check
    dtype: torch.dtype


def _jobs() -> Iterator[_Job]:
    """The native kernels are always checked, since they run whatever the chosen provider does not."""
    for isa in cpu_ops.available_isas():
        for op, check in NATIVE_CHECKS.items():
            yield from (_Job("native", isa, op, check, dtype) for dtype in check.dtypes)
    provider = _providers.active()
    for op, check in PROVIDER_CHECKS.get(provider, {}).items():
        dtypes = (dtype for dtype in check.dtypes if _providers.for_packing(dtype) == provider)
        yield from (_Job(provider, cpu_ops.active_isa(), op, check, dtype) for dtype in dtypes)


@contextlib.contextmanager
def _use_provider(name: str) -> Iterator[None]:
    before = os.environ.get("CPU_OPS_PROVIDER", "")
    os.environ["CPU_OPS_PROVIDER"] = name
    try:
        yield
    finally:
        os.environ["CPU_OPS_PROVIDER"] = before


def _outcome(job: _Job) -> dict[str, Any]:
    torch.manual_seed(0)
    with _use_provider(job.provider), use_isa(job.isa):
        error = max(job.check.errors(job.dtype))
    return {
        "provider": job.provider,
        "isa": job.isa,
        "op": job.op,
        "dtype": dtype_name(job.dtype),
        "error": error if math.isfinite(error) else None,
        "passed": error <= 1,
    }


def _row(outcome: dict[str, Any]) -> tuple[str, ...]:
    kernels = outcome["isa"] if outcome["provider"] == "native" else outcome["provider"]
    error = "unbounded" if outcome["error"] is None else f"{outcome['error']:.2f}"
    return kernels, outcome["op"], outcome["dtype"], "ok" if outcome["passed"] else "FAILED", error


def run(arguments: argparse.Namespace) -> int:
    jobs = list(_jobs())
    outcomes = [_outcome(job) for job in progress(jobs, len(jobs), "Checking")]
    failed = sum(not outcome["passed"] for outcome in outcomes)
    if arguments.json:
        print_json({"passed": failed == 0, "checks": outcomes})
    else:
        print_table(map(_row, outcomes), ("Kernels", "Op", "Dtype", "Result", "Error / tolerance"), left=4)
        print(f"{len(outcomes) - failed} passed, {failed} failed")
    return 1 if failed else 0
