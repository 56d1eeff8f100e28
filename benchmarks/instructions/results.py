"""Counts, as JSON and as a Markdown table."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.instructions.cases import CASES
from benchmarks.instructions.machines import MACHINES

OURS = "cpu-ops"


@dataclass(frozen=True)
class Count:
    """The instructions of one call. `error` is the result's relative error, or None if it was not checked."""

    program: str
    isa: str
    case: str
    m: int
    variant: str
    instructions: int
    error: float | None

    @property
    def per_thousand(self) -> float:
        return 1000 * self.instructions / CASES[self.case].multiply_adds(self.m)


def save(path: Path, counts: list[Count]) -> None:
    path.write_text("[\n" + ",\n".join(json.dumps(asdict(count)) for count in counts) + "\n]\n")


def load(path: Path) -> list[Count]:
    return [Count(**fields) for fields in json.loads(path.read_text())]


def table(counts: list[Count]) -> str:
    """Has a row for each ISA, case and program, with the least count among that program's variants at each M.

    The least count of a cell is bold, if there are several programs to compare.
    """
    sizes = sorted({count.m for count in counts})
    lines = [["ISA", "Case", "Kernels", *(f"M = {m}" for m in sizes)], ["---"] * 3 + ["--:"] * len(sizes)]
    for isa in MACHINES:
        for case in CASES:
            rivals = [count for count in counts if (count.isa, count.case) == (isa, case)]
            programs = sorted({count.program for count in rivals}, key=lambda name: (name != OURS, name))
            for program in programs:
                heading = [f"`{isa}`", f"`{case}`"] if program == programs[0] else ["", ""]
                lines.append([*heading, program, *(_cell([c for c in rivals if c.m == m], program) for m in sizes)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _cell(rivals: list[Count], program: str) -> str:
    own = [count.per_thousand for count in rivals if count.program == program]
    others = [count.per_thousand for count in rivals if count.program != program]
    if not own:
        return ""
    return f"**{min(own):.1f}**" if others and min(own) <= min(others) else f"{min(own):.1f}"
