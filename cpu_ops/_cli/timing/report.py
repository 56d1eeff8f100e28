"""Writes samples as text. A figure is shown as its median, with its range over the rounds in brackets."""

import statistics
from collections.abc import Mapping, Sequence

from cpu_ops._cli.timing.rounds import Samples


def number(value: float) -> str:
    """Three significant digits, or all the digits of a larger number."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return "".join(map(number, values))
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"


def print_samples(samples: Mapping[str, Samples]) -> None:
    """Prints one line for each contestant."""
    for name, figures in samples.items():
        print(f"{name}:", ", ".join(f"{figure} {spread(values)}" for figure, values in figures.items()), flush=True)


def markdown_table(title: str, samples: Mapping[str, Samples], footer: Sequence[Sequence[str]] = ()) -> str:
    """A table with a row for each contestant and a column for each figure, followed by the rows of `footer`."""
    columns = list(dict.fromkeys(figure for figures in samples.values() for figure in figures))
    rows = [[title, *columns], ["---"] * (1 + len(columns))]
    rows += [[name, *(spread(figures.get(column, [])) for column in columns)] for name, figures in samples.items()]
    rows += [[*row, *[""] * (len(rows[0]) - len(row))] for row in footer]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
