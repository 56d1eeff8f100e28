"""Runs a program under qemu, with the plugin that counts the instructions between its two markers."""

import functools
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.instructions.machines import SOURCES, Architecture, CountError, Machine, output


@dataclass(frozen=True)
class Block:
    """Straight-line code, and how often it ran."""

    runs: int
    addresses: tuple[int, ...]

    @property
    def executed(self) -> int:
        return self.runs * len(self.addresses)


class Counter:
    """Counts on one machine. `folder` is for its temporary files."""

    def __init__(self, machine: Machine, folder: Path) -> None:
        self._qemu = (machine.architecture.qemu, "-cpu", machine.cpu)
        self._plugin = _build_plugin(machine.architecture, folder)

    def run(self, program: Path, *arguments: str | Path) -> str:
        """Runs a program without counting, and returns what it printed."""
        return output(*self._qemu, program, *arguments)

    def count(self, program: Path, *arguments: str | Path) -> list[Block]:
        """Returns the blocks that ran between the markers."""
        with tempfile.NamedTemporaryFile("r") as log:
            output(*self._qemu, "-plugin", self._plugin, "-d", "plugin", "-D", log.name, program, *arguments)
            lines = log.read().splitlines()
        if (markers := lines.count("marker")) != 2:
            raise CountError(f"{program} must call getppid() twice, but called it {markers} times")
        return [Block(int(runs), tuple(map(int, addresses))) for runs, *addresses in map(str.split, lines[2:])]


@functools.cache
def _build_plugin(architecture: Architecture, folder: Path) -> Path:
    # qemu 9 refuses version 1 of its plugin interface, and qemu 8 refuses version 2. What we use is the same in both.
    major = int(re.findall(r"version (\d+)", output(architecture.qemu, "--version"))[0])
    defines = (f"-DAPI_VERSION={1 if major < 9 else 2}", f"-DMARKER={architecture.getppid}")
    plugin = folder / f"{architecture.name}.so"
    output("cc", "-O2", "-shared", "-fPIC", *defines, SOURCES / "plugin.c", "-o", plugin)
    return plugin
