"""Installs vLLM and the cross-built wheel for another architecture, with the script that a user runs there.

Only Python is emulated. uv, CMake and the compilers are this machine's own, since the emulator cannot start foreign
programs, and would take hours to run them.
"""

import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from cpu_ops._cli.timing.server import LOOPBACK_ONLY
from tests.foreign.wheels import build_wheel, folder_of, foreign_path, foreign_python
from tests.isas.targets import ROOT, TARGETS, output


@dataclass(frozen=True)
class Cpu:
    """`name` is the same to qemu and to GCC. `isa` is the one that the library must choose."""

    architecture: str
    name: str
    isa: str
    qemu_options: str = ""

    @property
    def folder(self):
        return folder_of(self.architecture) / self.name

    def program(self, name):
        """The command that runs a program of the environment, such as `vllm`."""
        programs = folder_of(self.architecture) / "venv/bin"
        return [str(programs / "python"), *([] if name == "python" else [str(programs / name)])]

    def variables(self):
        """The environment variables under which those programs run on this CPU."""
        return _variables(self.architecture) | {
            "QEMU_CPU": self.name + self.qemu_options,
            "CXX": str(self._write_compiler()),
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "inductor"),
            "VLLM_CACHE_ROOT": str(self.folder / "vllm"),
        }

    def _write_compiler(self):
        """A cross compiler for Inductor. It takes "native" to mean this CPU, and finds the foreign system's headers."""
        target, headers = TARGETS[self.architecture], Path(foreign_path(self.architecture, "sysroot"), "usr/include")
        compiler = shlex.join([target.tool("g++"), f"-idirafter{headers}", f"-idirafter{headers / target.triple}"])
        arguments = f'"${{@/#-m@(arch|cpu)=native/-mcpu={self.name}}}"'
        return _write_script(self.folder / "g++", f"shopt -s extglob\nexec {compiler} {arguments}")


CPUS = (
    Cpu("aarch64", "neoverse-n1", "neon_dotprod"),
    # It has BF16 and I8MM, and SVE, which Inductor's code uses. Pointer authentication is slow to emulate.
    Cpu("aarch64", "neoverse-v1", "neon_bf16", ",pauth=off"),
    Cpu("ppc64le", "power9", "vsx"),
    Cpu("ppc64le", "power10", "vsx_mma"),
)


def _write_script(path, body):
    """Replaces the file in one step, since it may be running."""
    path.parent.mkdir(parents=True, exist_ok=True)
    new = path.with_name(f"{path.name}.{os.getpid()}")
    new.write_text(f"#!/bin/bash\n{body}\n")
    new.chmod(0o755)
    return new.replace(path)


def _variables(architecture):
    return {
        **os.environ,
        **LOOPBACK_ONLY,
        "QEMU_CPU": oldest_cpu(architecture).name,
        "OMP_WAIT_POLICY": "passive",
        "PYTHONDONTWRITEBYTECODE": "",  # Without bytecode, every emulated import takes several times as long.
        # cpu_ops must come from the wheel, and not from this checkout.
        "PYTHONPATH": "",
        "PYTHONSAFEPATH": "1",
    }


def oldest_cpu(architecture):
    return next(cpu for cpu in CPUS if cpu.architecture == architecture)


def newest_cpu(architecture):
    return next(cpu for cpu in reversed(CPUS) if cpu.architecture == architecture)


def _create_venv(architecture):
    """Does `python3 -m venv --system-site-packages`, and then makes that environment's Python start the emulator."""
    venv, python = folder_of(architecture) / "venv", foreign_python(architecture)
    if not venv.exists():
        output(*python, "-m", "venv", "--system-site-packages", "--without-pip", venv)
        # Python looks for its environment beside the program that this variable names.
        _write_script(venv / "bin/python", f'__PYVENV_LAUNCHER__=$0 exec {shlex.join(python)} --cpu "$QEMU_CPU" "$@"')
        for alias in venv.glob("bin/python?*"):
            alias.unlink()
            alias.symlink_to("python")
    return venv


def _cross_build_variables(architecture):
    """Makes the script build with this machine's tools. On Power it builds xgrammar."""
    excludes = folder_of(architecture) / "excludes"
    excludes.write_text("cmake\nninja\n")
    # How fast a dependency runs does not matter here, and optimising it would take most of the install's time.
    options = [*TARGETS[architecture].cmake_options(), "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -fno-lto -Wno-error"]
    return {
        "UV": shutil.which("uv"),
        "UV_EXCLUDE": str(excludes),
        "UV_COMPILE_BYTECODE": "0",  # That would compile every module under emulation, and not just those in use.
        "SKBUILD_CMAKE_ARGS": ";".join(options),
        # xgrammar's build asks Python where libtvm_ffi is, and the linker needs that path as this machine sees it.
        "LD_LIBRARY_PATH": str(Path(foreign_path(architecture, "sysroot"), "usr/lib")),
    }


def install(architecture):
    wheel = build_wheel(architecture)
    variables = _variables(architecture) | _cross_build_variables(architecture)
    subprocess.run([ROOT / "scripts/install-serving", _create_venv(architecture), wheel], env=variables, check=True)
