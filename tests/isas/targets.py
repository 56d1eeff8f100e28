"""Each architecture's ISAs, toolchain and emulated CPUs."""

import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]


def output(*command, **options):
    """Runs a command and returns what it printed. If it fails, the error has all its output."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode != 0:
        raise RuntimeError(f"{shlex.join(map(str, command))} gave {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout


def build(name, *options, target="all"):
    folder = ROOT / "build" / name
    output("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options)
    output("cmake", "--build", folder, "--target", target, "--parallel", str(os.cpu_count()))
    return folder


def build_tests(name, *options, target="kernel_tests"):
    return build(name, "-DCPU_OPS_TORCH=OFF", "-DCPU_OPS_TESTS=ON", *options, target=target)


@dataclass(frozen=True)
class Cpu:
    """An emulated CPU.

    `emulator` is a qemu program, or "avx512" for the command in CPU_OPS_X86_EMULATOR. `best_isa` is the ISA that the
    library must choose on this CPU. `also_runs` is one that is tested on it, although it is not chosen.
    """

    name: str
    emulator: str
    model: str
    best_isa: str
    also_runs: str = ""

    def command(self):
        """Returns the command that runs a static program on this CPU, or None if its emulator is not installed."""
        if self.emulator != "avx512":
            return [self.emulator, "-cpu", self.model] if shutil.which(self.emulator) else None
        command = shlex.split(os.environ.get("CPU_OPS_X86_EMULATOR", ""))
        if not command or not shutil.which(command[0]):
            return None
        if Path(command[0]).name.startswith("sde"):
            flags = {"arrow_lake": "-arl", "skylake_x": "-skx", "icelake": "-icx", "sapphire_rapids": "-spr"}
            return [*command, flags[self.model], "--"]
        return [*command, "--cpu", self.model]


@dataclass(frozen=True)
class Target:
    """An architecture, with its GNU toolchain and its emulated CPUs, oldest first."""

    architecture: str
    triple: str
    cpus: tuple[Cpu, ...]

    @property
    def is_native(self):
        return platform.machine() == self.architecture

    @property
    def isas(self):
        """This architecture's ISAs, with `portable` last. They are read from csrc/isa, so that none is left out."""
        files = sorted((ROOT / "csrc/isa").glob("*/isa.cmake"))
        return [path.parent.name for path in files if f"ARCH {self.architecture}" in path.read_text()] + ["portable"]

    def tool(self, name):
        return name if self.is_native else f"{self.triple}-{name}"

    def cmake_options(self, compiler=None):
        cross = ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={self.architecture}"]
        compiler = f"-DCMAKE_CXX_COMPILER={compiler or self.tool('g++')}"
        return ["-DCMAKE_BUILD_TYPE=Release", compiler, *([] if self.is_native else cross)]

    def build_tests(self):
        return build_tests(self.architecture, *self.cmake_options(), "-DCMAKE_EXE_LINKER_FLAGS=-static")


TARGETS = {
    target.architecture: target
    for target in (
        Target(
            "x86_64",
            "x86_64-linux-gnu",
            (
                Cpu("Nehalem", "qemu-x86_64", "Nehalem", "portable"),
                Cpu("Haswell", "qemu-x86_64", "Haswell", "avx2"),
                Cpu("Arrow Lake", "avx512", "arrow_lake", "avx2_vnni"),
                Cpu("Skylake-X", "avx512", "skylake_x", "avx512"),
                Cpu("Ice Lake", "avx512", "icelake", "avx512_vnni"),
                Cpu("Sapphire Rapids", "avx512", "sapphire_rapids", "avx512_vnni", also_runs="avx512_bf16"),
            ),
        ),
        Target(
            "aarch64",
            "aarch64-linux-gnu",
            (
                Cpu("Cortex-A72", "qemu-aarch64", "cortex-a72", "neon"),
                Cpu("Neoverse N1", "qemu-aarch64", "neoverse-n1", "neon_dotprod"),
                Cpu("qemu's max", "qemu-aarch64", "max,pauth=off,sve=off,sme=off", "neon_bf16"),
            ),
        ),
        Target(
            "ppc64le",
            "powerpc64le-linux-gnu",
            (
                Cpu("POWER8", "qemu-ppc64le", "power8", "portable"),
                Cpu("POWER9", "qemu-ppc64le", "power9", "vsx"),
                Cpu("POWER10", "qemu-ppc64le", "power10", "vsx_mma"),
            ),
        ),
    )
}
