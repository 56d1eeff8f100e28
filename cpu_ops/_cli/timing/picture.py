"""Draws bar charts, with our bars in colour and a dashed line at the machine's limit."""

import contextlib
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cpu_ops._cli.timing.measure import Result, by_table
from cpu_ops._cli.timing.report import number

_OUR_COLORS = ("#0b5394", "#3d85c6", "#9fc5e8", "#38761d", "#674ea7")
_GREY = "#b7b7b7"
_PEER_COLORS = {"PyTorch": "#e69138", "stock vLLM": _GREY}
_LIMIT_LINE: dict[str, Any] = {"color": "black", "linewidth": 0.8, "linestyle": "--", "zorder": 0}


@contextlib.contextmanager
def grid(path: Path, title: str, shape: tuple[int, int], inches: tuple[float, float]) -> Iterator[Any]:
    """Yields a `shape` array of matplotlib axes, each `inches` wide and high, and then saves the picture."""
    rows, columns = shape
    figure = Figure(figsize=(columns * inches[0], 0.5 + rows * inches[1]), layout="constrained")
    figure.suptitle(title)
    yield figure.subplots(rows, columns, squeeze=False, sharey="row")
    figure.savefig(path, dpi=110)


def draw_ranges(axes: Any, title: str, bars: Mapping[str, list[float]], ours: int) -> None:
    """Draws each contestant's median as a bar, and its range as whiskers. The first `ours` contestants are ours."""
    for place, values in enumerate(bars.values()):
        if values:
            middle = statistics.median(values)
            whiskers = [[middle - min(values)], [max(values) - middle]]
            bar = axes.barh(place, middle, xerr=whiskers, color=_OUR_COLORS[place] if place < ours else _GREY)
            axes.bar_label(bar, [number(middle)], padding=3, fontsize=9)
    axes.set_title(title, fontsize=10)
    axes.set_yticks(range(len(bars)), list(bars))
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.margins(x=0.18)
    axes.spines[["top", "right"]].set_visible(False)


def draw_shares(results: list[Result], title: str, path: Path) -> None:
    """Draws one chart for each table of `cpu-ops bench`, in shares of the roofline."""
    tables = by_table(results)
    with grid(path, title, (len(tables), 1), inches=(9, 3.2)) as charts:
        for axes, (name, table) in zip(charts[:, 0], tables.items(), strict=True):
            _draw_table(axes, name, table)


def _shares_with_peers(result: Result) -> dict[str, float]:
    name, seconds = next(iter(result.seconds.items()))
    peers = {peer: result.shares[name] * seconds / taken for peer, taken in result.peer_seconds.items()}
    return {f"cpu-ops, {variant}": share for variant, share in result.shares.items()} | peers


def _draw_table(axes: Any, title: str, results: list[Result]) -> None:
    """Linear layers get one cluster of bars for each M, which is the geometric mean over their shapes."""
    clusters: dict[str, list[dict[str, float]]] = {}
    for result in results:
        label = f"M = {result.rows}" if result.rows else result.label.replace(", ", "\n")
        clusters.setdefault(label, []).append(_shares_with_peers(result))
    names = list(_shares_with_peers(results[0]))
    width = 0.8 / len(names)
    for i, name in enumerate(names):
        places = [cluster - 0.4 + (i + 0.5) * width for cluster in range(len(clusters))]
        heights = [statistics.geometric_mean(shares[name] for shares in cluster) for cluster in clusters.values()]
        axes.bar(places, heights, width, label=name, color=_PEER_COLORS.get(name) or _OUR_COLORS[i])
    axes.axhline(1, **_LIMIT_LINE)
    axes.set_xticks(range(len(clusters)), list(clusters), fontsize=8)
    axes.set(title=title, ylabel="Share of the roofline", ylim=(0, 1.25))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(ncols=len(names), loc="upper center", frameon=False, fontsize=9)
