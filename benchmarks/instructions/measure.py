"""Counts a program's variants for one cell of the table, by the protocol, and checks their results."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.instructions.cases import CASES, Floats, Linear
from benchmarks.instructions.counter import Block, Counter
from benchmarks.instructions.disassembly import copy_without_multiplies
from benchmarks.instructions.machines import MACHINES, CountError
from benchmarks.instructions.results import Count

# Of any row of a result, relative to the row's norm. Rounding x to int8 costs about 0.01.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Program:
    name: str
    path: Path


class Bench:
    """Takes counts, with its temporary files in `folder`. If `quick`, linear layers skip their arithmetic."""

    def __init__(self, folder: Path, quick: bool) -> None:
        self._folder = folder
        self._quick = quick
        self._copies: dict[tuple[Path, bool], Path] = {}

    def measure(self, program: Program, isa: str, case: str, m: int) -> Iterator[tuple[Count, list[Block]]]:
        counter = Counter(MACHINES[isa], self._folder)
        variants = counter.run(program.path, isa, case, str(m)).split()
        if not variants:
            return
        expected = CASES[case].write_inputs(self._folder, m)
        result = self._folder / "out.f32"
        # The branches of a softmax do depend on its scores.
        quick = self._quick and isinstance(CASES[case], Linear)
        path = self._copy(program.path, quick)
        for variant in variants:
            result.write_bytes(b"")
            blocks = counter.count(path, isa, case, str(m), variant, self._folder)
            error = None if quick else _check(f"{program.name} ({isa} {case} {m} {variant})", result, expected)
            yield Count(program.name, isa, case, m, variant, sum(block.executed for block in blocks), error), blocks

    def _copy(self, path: Path, quick: bool) -> Path:
        """The length of a program's path moves its stack, and memset takes more steps at some alignments."""
        if (path, quick) not in self._copies:
            copy = self._copies[path, quick] = self._folder / f"program{len(self._copies):02}"
            (copy_without_multiplies if quick else shutil.copy)(path, copy)
        return self._copies[path, quick]


def _check(who: str, path: Path, expected: Floats) -> float:
    """Returns the largest relative error of a row, or refuses the result."""
    result = np.fromfile(path, np.float32)
    if result.size != expected.size:
        raise CountError(f"{who} wrote {result.size} values to {path.name}, but should write {expected.size}")
    errors = np.linalg.norm(result.reshape(expected.shape) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    if not errors.max() <= _TOLERANCE:
        raise CountError(f"{who} gave a wrong result: a row's relative error is {errors.max():.3g}")
    return round(float(errors.max()), 6)
