"""Check this machine's kernels against a float64 reference."""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

import cpu_ops
from cpu_ops._cli.output import dtype_name, print_json, print_table, progress
from cpu_ops._ops.attention import FLOAT8_DTYPES
from cpu_ops._ops.linear import ACTIVATIONS
from cpu_ops._runtime.library import FLOAT_DTYPES, use_isa
from cpu_ops._testing import reference as _reference
from cpu_ops._testing.samples import FORMATS, PagedBatch, quantized_weight
from cpu_ops._weights.packed_weight import pack


def _linear(dtype: torch.dtype) -> Iterator[float]:
    for rows, activation, gated in zip((1, 2, 5, 8, 70), ACTIVATIONS, itertools.cycle((False, True))):
        x, weight, bias = (torch.randn(shape, dtype=dtype) / 2 for shape in ((rows, 601), (278, 601), (278,)))
        residual = torch.randn(rows, 139 if gated else 278, dtype=dtype)
        options: dict[str, Any] = {
            "activation": activation,
            "gated": gated,
            "out_scale": 0.5,
            "residual": residual,
        }
        expected = _reference.linear(x, weight, bias, **options)
        forms: list[torch.Tensor | cpu_ops.PackedWeight] = [weight, weight.T.contiguous().T]
        forms += [pack(weight, provider="native", compress=compress) for compress in (False, True)]
        for form in forms:
            out = cpu_ops.linear(x, form, bias, **options)
            last_row: dict[str, Any] = options | {"residual": residual[-1:]}
            alone = cpu_ops.linear(x[-1:], form, bias, **last_row)
            yield expected.error(out) if torch.equal(alone, out[-1:]) else math.inf


def _quantized_linear(dtype: torch.dtype) -> Iterator[float]:
    extras: list[dict[str, Any]] = [
        {"activations": "int8_asymmetric", "bits": bits, "zero_points": True} for bits in (4, 8)
    ]
    for options in (*FORMATS.values(), *extras):
        weight, x = quantized_weight(150, 601, **options), torch.randn(13, 601, dtype=dtype)
        packed = cpu_ops.pack_quantized(**weight)
        out = cpu_ops.linear(x, packed)
        is_invariant = all(torch.equal(cpu_ops.linear(x[:rows], packed), out[:rows]) for rows in (1, 2, 4))
        yield _reference.quantized_linear(x, weight).error(out) if is_invariant else math.inf


def _paged_attention(dtype: torch.dtype) -> Iterator[float]:
    variants: list[dict[str, Any]] = [
        {},
        {"sliding_window": 50, "softcap": 3.0},
        {"causal": False, "alibi_slopes": torch.rand(6) / 50, "sinks": torch.randn(6)},
    ]
    for head_size, options in zip((128, 64, 40), variants, strict=True):
        batch = PagedBatch([(1, 1300), (37, 37), (9, 200)], 6, 2, head_size, dtype, block_size=32)
        yield batch.expected(**options).error(batch.run(**options))
    for float8 in FLOAT8_DTYPES:
        batch = PagedBatch([(1, 300), (37, 37)], 6, 2, 72, dtype, 32, float8)
        yield batch.expected().error(batch.run())


def _attention(dtype: torch.dtype) -> Iterator[float]:
    query, key, value = (torch.randn(2, heads, 150, 64, dtype=dtype) for heads in (4, 2, 2))
    for mask in (None, torch.rand(150, 150) > 0.3, torch.randn(2, 1, 150, 150, dtype=dtype)):
        options: dict[str, Any] = {"is_causal": mask is None, "enable_gqa": True}
        expected = _reference.attention(query, key, value, mask, **options)
        yield expected.error(cpu_ops.attention(query, key, value, mask, **options))


_CHECKS: dict[str, Callable[[torch.dtype], Iterator[float]]] = {
    "linear": _linear,
    "linear, quantised": _quantized_linear,
    "paged_attention": _paged_attention,
    "attention": _attention,
}


def run(arguments: argparse.Namespace) -> int:
    torch.manual_seed(0)
    plan = list(itertools.product(cpu_ops.available_isas(), _CHECKS, FLOAT_DTYPES))
    checks: list[dict[str, Any]] = []
    for isa, op, dtype in progress(plan, len(plan), "Checking"):
        with use_isa(isa):
            error = max(_CHECKS[op](dtype))
        finite = error if math.isfinite(error) else None
        checks.append({"isa": isa, "op": op, "dtype": dtype_name(dtype), "error": finite, "passed": error <= 1})

    failed = sum(not check["passed"] for check in checks)
    if arguments.json:
        print_json({"passed": failed == 0, "checks": checks})
    else:
        rows = (
            (
                c["isa"],
                c["op"],
                c["dtype"],
                "ok" if c["passed"] else "FAILED",
                "unbounded" if c["error"] is None else f"{c['error']:.2f}",
            )
            for c in checks
        )
        print_table(rows, ("ISA", "Op", "Dtype", "Result", "Error / tolerance"), left=4)
        print(f"{len(checks) - failed} passed, {failed} failed")
    return 1 if failed else 0
