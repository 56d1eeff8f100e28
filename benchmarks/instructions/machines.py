"""The emulated CPUs, their toolchains, and the cross build of our driver."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).parent
BUILD = SOURCES.parents[1] / "build/instructions"


class CountError(Exception):
    """A count could not be taken. The message says why."""


def output(*command: str | Path) -> str:
    """Runs a command and returns what it printed. If it fails, the error has all its output."""
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise CountError(f"{command[0]} is not installed; docs/instruction-counts.md lists what is needed") from None
    if result.returncode != 0:
        raise CountError(f"{shlex.join(map(str, command))} gave {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout


@dataclass(frozen=True)
class Architecture:
    """An architecture. `multiply`, `load` and `store` match the mnemonics that objdump prints."""

    name: str
    triple: str
    elf_machine: int
    getppid: int  # The number of that system call.
    nop: int
    multiply: str
    load: str
    store: str
    vector_operand: str  # Matches the operands of an instruction that uses a vector register.

    @property
    def qemu(self) -> str:
        return f"qemu-{self.name}"

    def tool(self, name: str) -> str:
        return f"{self.triple}-{name}"


AARCH64 = Architecture(
    "aarch64",
    "aarch64-linux-gnu",
    elf_machine=183,
    getppid=173,
    nop=0xD503201F,
    multiply=r"fmla|b?fmlal[bt2]?|(s|u|us|su|bf)(dot|mmla)",
    load=r"ld.*|prfu?m",
    store=r"st.*",
    vector_operand=r"\bv\d+\.",
)
PPC64LE = Architecture(
    "ppc64le",
    "powerpc64le-linux-gnu",
    elf_machine=21,
    getppid=64,
    nop=0x60000000,
    multiply=r"xvmadd[am]sp|vmaddfp|vmsum.*|vmul[eo].*|(pm)?(dm)?xv.*ger.*",
    load=r"p?l(?!is?$|a$|nia$).*|dcbt.*",
    store=r"p?st.*",
    vector_operand=r"\b(vs?|a)\d+\b",
)


@dataclass(frozen=True)
class Machine:
    """An ISA, and the emulated CPU that it is counted on. `cpu` is the argument of qemu's -cpu."""

    isa: str
    architecture: Architecture
    cpu: str


MACHINES = {
    machine.isa: machine
    for machine in (
        Machine("neon_dotprod", AARCH64, "neoverse-n1"),
        Machine("neon_bf16", AARCH64, "max,pauth=off,sve=off,sme=off"),
        Machine("vsx", PPC64LE, "power9"),
        Machine("vsx_mma", PPC64LE, "power10"),
    )
}


def architecture_of(program: Path) -> Architecture:
    with program.open("rb") as file:
        header = file.read(20)
    for architecture in (AARCH64, PPC64LE):
        if header.startswith(b"\x7fELF") and int.from_bytes(header[18:], "little") == architecture.elf_machine:
            return architecture
    raise CountError(f"{program} is not a program for aarch64 or ppc64le")


def build_driver(architecture: Architecture, isas: list[str]) -> Path:
    """Builds what has changed of the core, with the kernels of `isas` alone, and returns the driver."""
    folder = BUILD / architecture.name
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": architecture.name,
        "CMAKE_CXX_COMPILER": architecture.tool("g++"),
        "CPU_OPS_ISAS": ";".join(isas),
    }
    output(
        "cmake", "-S", SOURCES, "-B", folder, "-G", "Ninja", *(f"-D{key}={value}" for key, value in settings.items())
    )
    output("cmake", "--build", folder, "--parallel", str(os.cpu_count()))
    return folder / "driver"
