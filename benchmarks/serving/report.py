"""One model's results, as a table and as a row of a picture."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.serving.works import WORKS

OURS, LIMIT = "cpu-ops", "The machine's limit"

# For each contestant and figure, the value of each round.
Results = dict[str, dict[str, list[float]]]


def over_best_peer(results: Results, work: str) -> float | None:
    peers = [median(runs[work]) for name, runs in results.items() if name not in (OURS, LIMIT) and work in runs]
    return median(results[OURS][work]) / max(peers) if peers else None


def _spread(values: list[float] | None) -> str:
    if not values:
        return ""
    return f"{median(values):.3g}" + f" ({min(values):.3g} to {max(values):.3g})" * (len(values) > 1)


def table(model: str, results: Results) -> str:
    columns = list(results[OURS])
    rows = [[model, *columns], ["---"] * (1 + len(columns))]
    rows += [[name, *(_spread(runs.get(column)) for column in columns)] for name, runs in results.items()]
    if ratios := [ratio for work in WORKS if (ratio := over_best_peer(results, work))]:
        rows.append(["Over the best peer", *(f"{ratio:.2f}" for ratio in ratios)])
    shares = (median(results[OURS][work]) / median(results[LIMIT][work]) for work in WORKS)
    rows.append(["Share of the limit", *(f"{share:.0%}" for share in shares)])
    return "\n".join(f"| {' | '.join(row + [''] * (len(rows[0]) - len(row)))} |" for row in rows)


def draw(models: Mapping[str, Results], machine: str, path: Path) -> None:
    """Bars are medians, whiskers are ranges, and the dashed line is the limit."""
    figure = Figure(figsize=(12, 0.5 + 2.2 * len(models)), layout="constrained")
    figure.suptitle(f"Tokens a second on {machine}. The dashed line is the machine's limit for 16-bit weights.")
    grid = figure.subplots(len(models), len(WORKS), squeeze=False, sharey="row")
    for row, (model, results) in zip(grid, models.items(), strict=True):
        names = [name for name in results if name != LIMIT]
        for axes, work in zip(row, WORKS, strict=True):
            for place, name in enumerate(names):
                if runs := results[name].get(work):
                    middle = median(runs)
                    whiskers = [[middle - min(runs)], [max(runs) - middle]]
                    bar = axes.barh(place, middle, xerr=whiskers, color="#0b5394" if name == OURS else "#b7b7b7")
                    axes.bar_label(bar, [f"{middle:.3g}"], padding=3, fontsize=9)
            axes.axvline(median(results[LIMIT][work]), color="black", linewidth=0.8, linestyle="--", zorder=0)
            ratio = over_best_peer(results, work)
            axes.set_title(work + (f"\n{ratio:.2f} times the best peer" if ratio else ""), fontsize=10)
            axes.margins(x=0.18)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].set_yticks(range(len(names)), names)
        row[0].invert_yaxis()
        row[0].set_ylabel(model, fontweight="bold")
    figure.savefig(path, dpi=110)
