"""Rewrites the tables of README.md and of the pages on performance, and the picture, from the saved results."""

import re
from pathlib import Path

from benchmarks.scoreboard import report
from benchmarks.scoreboard.workloads import WORKLOADS

ROOT = Path(__file__).parents[2]

# The CPU whose results the README and the picture show.
_HEADLINE = report.RESULTS / "zen5.json"
_MARKED = re.compile(r"(<!-- scoreboard -->\n).*?(<!-- end -->)", re.DOTALL)


def _boards(results: report.Results, *, of_server: bool) -> dict[str, report.Board]:
    """The other boards are the library's."""
    return {title: board for title, board in sorted(results["boards"].items()) if title.endswith(" bits") == of_server}


def _served_boards() -> dict[str, report.Board]:
    return _boards(report.load(_HEADLINE), of_server=True)


def _all_tables(*, of_server: bool) -> str:
    parts = []
    for results in map(report.load, sorted(report.RESULTS.glob("*.json"))):
        if boards := _boards(results, of_server=of_server):
            parts += [f"On {results['host']}:", *(report.table(*board) for board in boards.items())]
    return "\n\n".join(parts)


def _headline_table() -> str:
    rows = [["Model, and the peers' bits", "Ours", *WORKLOADS], ["---"] * (2 + len(WORKLOADS))]
    for title, board in _served_boards().items():
        for name in report.ours_in(board):
            rows.append([title, name.partition(", ")[2], *report.ratio_cells(board, name, list(WORKLOADS))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def pages() -> dict[Path, str]:
    """What each page should hold."""
    tables = {
        ROOT / "README.md": _headline_table(),
        ROOT / "docs/performance.md": _all_tables(of_server=True),
        ROOT / "docs/performance-library.md": _all_tables(of_server=False),
    }
    return {
        page: _MARKED.sub(lambda mark, table=table: f"{mark[1]}\n{table}\n\n{mark[2]}", page.read_text())  # type: ignore[misc]
        for page, table in tables.items()
    }


def draw(path: Path) -> None:
    from cpu_ops._cli.timing import picture  # matplotlib is optional.

    boards, title = _served_boards(), f"Tokens a second on {report.load(_HEADLINE)['host']}"
    with picture.grid(path, title, (len(boards), len(WORKLOADS)), inches=(3.2, 2.3)) as charts:
        for row, (name, board) in zip(charts, boards.items(), strict=True):
            row[0].set_ylabel(name.replace(", ", "\n"), fontweight="bold")
            for axes, workload in zip(row, WORKLOADS, strict=True):
                bars = {who: samples.get(workload, []) for who, samples in board.items() if who != report.LIMIT}
                picture.draw_ranges(axes, workload, bars, ours=len(report.ours_in(board)))


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
    draw(ROOT / "docs/speed.png")
