"""A program's instructions, sorted into classes."""

import functools
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from benchmarks.instructions.machines import Architecture, architecture_of, output

CLASSES = ("multiply", "vector", "load", "store", "scalar")


@dataclass(frozen=True)
class Instruction:
    function: str
    file_offset: int
    text: str

    @property
    def mnemonic(self) -> str:
        return self.text.split()[0]

    def classify(self, architecture: Architecture) -> str:
        """Returns one of CLASSES. Prefetches count as loads, and branches as scalar."""
        if re.fullmatch(architecture.load, self.mnemonic):
            return "load"
        if re.fullmatch(architecture.store, self.mnemonic):
            return "store"
        if re.fullmatch(architecture.multiply, self.mnemonic):
            return "multiply"
        return "vector" if re.search(architecture.vector_operand, self.text.partition("<")[0]) else "scalar"


@functools.cache
def disassemble(program: Path) -> dict[int, Instruction]:
    """Returns the instruction at each address of a static program."""
    options = ("--disassemble", "--demangle", "--no-show-raw-insn", "--file-offsets")
    listing = output(architecture_of(program).tool("objdump"), *options, program)
    instructions = {}
    function, offset = "", 0
    for line in listing.splitlines():
        address, is_instruction, text = line.partition(":\t")
        if is_instruction:
            at = int(address, 16)
            instructions[at] = Instruction(function, at + offset, text)
        elif start := re.fullmatch(r"(\w+) <(.*)> \(File Offset: (\w+)\):", line):
            function, offset = start[2], int(start[3], 16) - int(start[1], 16)
    return instructions


def copy_without_multiplies(program: Path, copy: Path) -> None:
    """Copies a program, with a no-op in place of each vector multiply-add.

    qemu spends most of its time on those. No branch of a GEMM depends on their results, so the copy executes as many
    instructions as the program does, at the same addresses. The packing of A keeps its own: for int16, it branches on
    a sum of squares.
    """
    architecture = architecture_of(program)
    is_multiply = re.compile(rf"({architecture.multiply})\s").match
    shutil.copy(program, copy)
    with copy.open("r+b") as file:
        for instruction in disassemble(program).values():
            if "pack_rows<" in instruction.function:
                continue
            # Power's masked multiplies stay, as they have 8 bytes and two no-ops would be counted as two.
            if is_multiply(instruction.text) and not instruction.text.startswith("pm"):
                file.seek(instruction.file_offset)
                file.write(architecture.nop.to_bytes(4, "little"))
