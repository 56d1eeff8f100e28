"""Draws results as shares of the roofline."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cpu_ops._cli.timing.measure import Result, by_table

_OUR_COLORS = ("#0b5394", "#3d85c6", "#9fc5e8", "#38761d", "#674ea7")
_PEER_COLORS = {"PyTorch": "#e69138", "stock vLLM": "#999999"}


def _shares(result: Result) -> dict[str, float]:
    name, seconds = next(iter(result.seconds.items()))
    peers = {peer: result.shares[name] * seconds / taken for peer, taken in result.peer_seconds.items()}
    return {f"cpu-ops, {variant}": share for variant, share in result.shares.items()} | peers


def draw(results: list[Result], title: str, path: Path) -> None:
    """A panel for each table. Linear layers are averaged over their shapes, for each number of rows."""
    tables = by_table(results)
    figure = Figure(figsize=(9, 0.5 + 3.2 * len(tables)), layout="constrained")
    figure.suptitle(title)
    for axes, (table, rows) in zip(figure.subplots(len(tables), squeeze=False)[:, 0], tables.items(), strict=True):
        groups: dict[str, list[dict[str, float]]] = {}
        for result in rows:
            label = f"M = {result.rows}" if result.rows else result.label.replace(", ", "\n")
            groups.setdefault(label, []).append(_shares(result))
        names = list(_shares(rows[0]))
        width = 0.8 / len(names)
        for i, name in enumerate(names):
            heights = [statistics.geometric_mean(shares[name] for shares in group) for group in groups.values()]
            color = _PEER_COLORS.get(name) or _OUR_COLORS[i]
            axes.bar(
                [x - 0.4 + (i + 0.5) * width for x in range(len(groups))],
                heights,
                width,
                label=name,
                color=color,
            )
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set_xticks(range(len(groups)), list(groups), fontsize=8)
        axes.set(title=table, ylabel="Share of the roofline", ylim=(0, 1.25))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(ncols=len(names), loc="upper center", frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)
