"""Compares one model's results with the best peer and with the limit, as a table and as a row of a picture."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median

from benchmarks.serving.workloads import WORKLOADS
from cpu_ops._cli.timing.report import markdown_table
from cpu_ops._cli.timing.rounds import Samples

OURS, LIMIT = "cpu-ops", "The machine's limit"

# The samples of each engine, ours first, and of the limit.
Results = dict[str, Samples]


def over_best_peer(results: Results, workload: str) -> float | None:
    """None unless every peer has a figure for the workload, since a missing one might be the best."""
    peers = [samples.get(workload, []) for name, samples in results.items() if name not in (OURS, LIMIT)]
    return median(results[OURS][workload]) / max(map(median, peers)) if peers and all(peers) else None


def _limit(results: Results, workload: str) -> float | None:
    return median(samples) if (samples := results[LIMIT][workload]) else None


def table(model: str, results: Results) -> str:
    footer = []
    if any(ratios := [over_best_peer(results, workload) for workload in WORKLOADS]):
        footer.append(["Over the best peer", *(f"{ratio:.2f}" if ratio else "" for ratio in ratios)])
    speeds = ((median(results[OURS][workload]), _limit(results, workload)) for workload in WORKLOADS)
    footer.append(["Share of the limit", *(f"{ours / limit:.0%}" if limit else "" for ours, limit in speeds)])
    return markdown_table(model, results, footer)


def draw(models: Mapping[str, Results], machine: str, path: Path) -> None:
    from cpu_ops._cli.timing import picture  # matplotlib is optional.

    title = f"Tokens a second on {machine}. The dashed line is the machine's limit for our weights."
    with picture.grid(path, title, (len(models), len(WORKLOADS)), inches=(3, 2.2)) as charts:
        for row, (model, results) in zip(charts, models.items(), strict=True):
            row[0].set_ylabel(model, fontweight="bold")
            for axes, workload in zip(row, WORKLOADS, strict=True):
                bars = {name: samples.get(workload, []) for name, samples in results.items() if name != LIMIT}
                ratio = over_best_peer(results, workload)
                heading = workload + (f"\n{ratio:.2f} times the best peer" if ratio else "")
                picture.draw_ranges(axes, heading, bars, _limit(results, workload))
