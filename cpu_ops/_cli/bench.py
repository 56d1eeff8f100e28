"""Time the kernels beside this machine's roofline, PyTorch, and vLLM's own CPU build if it is installed."""

import argparse
import dataclasses
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import cpu_ops
from cpu_ops._cli.options import positive
from cpu_ops._cli.output import dtype_name, print_json, print_table, progress
from cpu_ops._cli.timing import cases
from cpu_ops._cli.timing.measure import Case, Result, by_table, mean_shares, measure
from cpu_ops._cli.timing.roofline import Roofline, claim_cores
from cpu_ops._runtime import machine
from cpu_ops._runtime.library import FLOAT_DTYPES
from cpu_ops._testing.samples import FORMATS

_DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        choices=["linear", "attention", "quantized", "experts"],
        help="run one kind of kernel; quantized and experts run only if they are named",
    )
    parser.add_argument("--dtype", nargs="+", choices=_DTYPES, default=["bfloat16"], help="default: bfloat16")
    parser.add_argument(
        "--rows", nargs="+", type=positive, default=cases.ROWS, metavar="M", help="rows of linear layers"
    )
    parser.add_argument("--rounds", type=positive, default=5, help="samples of each case (default: 5)")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="also draw the results, to a new .png, .svg or .pdf file"
    )


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; install it, or cpu-ops with the `plot` extra")
    if path.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot is {path}, but must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"--plot is {path}, but there is no folder {path.parent}")
    if path.exists():
        raise ValueError(f"--plot is {path}, which exists; remove it or choose another name")


def _measure(arguments: argparse.Namespace) -> list[Result]:
    layers, rows = list(cases.LAYERS), arguments.rows
    # For each kind of kernel: how many cases it has in one dtype, and the function that makes them.
    kinds: dict[str, tuple[int, Callable[[torch.dtype], Iterator[Case]]]] = {
        "linear": (len(layers) * len(rows), lambda dtype: cases.linear_cases(dtype, layers, rows)),
        "attention": (len(cases.ATTENTION), lambda dtype: (cases.attention_case(dtype, *x) for x in cases.ATTENTION)),
        "quantized": (len(FORMATS) * len(layers) * len(rows), lambda dtype: cases.quantized_cases(dtype, layers, rows)),
        "experts": (2 * len(cases.MOE_LAYERS) * len(rows), lambda dtype: cases.moe_cases(dtype, rows)),
    }
    chosen = [kinds[name] for name in ([arguments.only] if arguments.only else ["linear", "attention"])]
    all_cases = (case for name in arguments.dtype for _, make in chosen for case in make(_DTYPES[name]))
    roofline = Roofline()
    total = len(arguments.dtype) * sum(count for count, _ in chosen)
    with torch.inference_mode():
        return [measure(case, roofline, arguments.rounds) for case in progress(all_cases, total, "Measuring")]


def _print_tables(results: list[Result]) -> None:
    for title, table in by_table(results).items():
        variants, peers = list(table[0].shares), list(table[0].peer_seconds)
        rows = []
        for result in table:
            seconds = result.seconds[variants[0]]
            rows.append(
                (
                    result.label + (f", M = {result.rows}" if result.rows else ""),
                    f"{result.flops / seconds / 1e9:.1f}",
                    f"{result.bytes / seconds / 1e9:.1f}",
                    *(f"{result.shares[name]:.0%}" for name in variants),
                    *(f"{result.peer_seconds[name] / seconds:.2f}x" for name in peers),
                )
            )
        rows.append(("Geometric mean", "", "", *(f"{share:.0%}" for share in mean_shares(table).values())))
        header = ("", "GFLOP/s", "GB/s", *variants, *(f"over {name}" for name in peers))
        print_table(rows, header, f"{title}: shares of the roofline; rates and ratios are for {variants[0]}")


def run(arguments: argparse.Namespace) -> int:
    if arguments.plot:
        _check_plot(arguments.plot)
    isa, cpu = cpu_ops.active_isa(), machine.cpu_name()
    claim_cores()
    results = _measure(arguments)
    gflops = statistics.median(result.peak_gflops for result in results)
    gbps = statistics.median(result.peak_gbps for result in results)
    summary = f"{cpu}, {torch.get_num_threads()} threads, {isa}: {gflops:.0f} GFLOP/s, {gbps:.1f} GB/s"
    if arguments.json:
        print_json(
            {
                "cpu": cpu,
                "threads": torch.get_num_threads(),
                "isa": isa,
                "roofline": {"gflops": gflops, "gbps": gbps},
                "mean_shares": {title: mean_shares(table) for title, table in by_table(results).items()},
                "results": [dataclasses.asdict(result) for result in results],
            }
        )
    else:
        _print_tables(results)
        print(f"Roofline of {summary}")
    if arguments.plot:
        from cpu_ops._cli.timing.picture import draw_shares  # matplotlib is optional.

        draw_shares(results, summary, arguments.plot)
    return 0
