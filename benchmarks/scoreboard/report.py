"""A board's results: as JSON, and as a table that compares ours with the best peer."""

import json
from pathlib import Path
from statistics import median
from typing import TypedDict

from benchmarks.scoreboard.encoders import ERROR
from benchmarks.scoreboard.workloads import PEAK
from cpu_ops._cli.timing.report import markdown_table
from cpu_ops._cli.timing.rounds import Samples

RESULTS = Path(__file__).with_name("results")

# The names of our contestants start with the first of these.
OURS, LIMIT = "cpu-ops", "The machine's limit in bfloat16"

# The samples of each contestant, ours first.
Board = dict[str, Samples]


class Results(TypedDict):
    host: str
    boards: dict[str, Board]


def load(path: Path) -> Results:
    return json.loads(path.read_text())


def save(path: Path, host: str, title: str, board: Board) -> None:
    """Adds a board to the file. It refuses a file from another machine, whose boards would not compare."""
    results: Results = load(path) if path.exists() else {"host": host, "boards": {}}
    if results["host"] != host:
        raise ValueError(f"{path} is from {results['host']}, but this is {host}; pass --results")
    results["boards"][title] = {
        name: {figure: [float(f"{x:.4g}") for x in values] for figure, values in samples.items()}
        for name, samples in board.items()
    }
    # One line for each contestant keeps the file short, and its changes readable.
    boards = (
        f" {json.dumps(name)}: {{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items()) + "}"
        for name, rows in results["boards"].items()
    )
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'{{"host": {json.dumps(host)}, "boards": {{\n' + ",\n".join(boards) + "}}\n")


def ours_in(board: Board) -> list[str]:
    return [name for name in board if name.startswith(OURS)]


def over_best_peer(board: Board, name: str, figure: str) -> float | None:
    """None unless every peer has the figure, since a missing one might be the best.

    Where we run a GGUF file, whose type ends our name, only the peers that run that file count.
    """
    kind = name.rpartition(", ")[2]
    peers = [
        samples.get(figure, [])
        for peer, samples in board.items()
        if peer not in (*ours_in(board), LIMIT) and (peer.endswith(kind) or not kind.isupper())
    ]
    if figure in (PEAK, ERROR) or not (peers and all(peers) and board[name].get(figure)):
        return None
    return median(board[name][figure]) / max(map(median, peers))


def ratio_cells(board: Board, name: str, figures: list[str]) -> list[str]:
    return [f"{ratio:.2f}" if (ratio := over_best_peer(board, name, figure)) else "" for figure in figures]


def table(title: str, board: Board) -> str:
    footer = [
        [f"**{name.removeprefix(f'{OURS}, ')} over the best peer**", *ratio_cells(board, name, list(board[name]))]
        for name in ours_in(board)
    ]
    return markdown_table(title, board, footer)
