"""Cross-builds the wheel against another architecture's torch.

CPU_OPS_FOREIGN_PYTHON names a command that runs that architecture's Python. docs/isas.md gives its interface.
"""

import os
import shlex
import shutil
import sys

from tests.isas.targets import ROOT, TARGETS, output


def foreign_python(architecture):
    command = shlex.split(os.environ.get("CPU_OPS_FOREIGN_PYTHON", ""))
    if not command:
        raise RuntimeError("set CPU_OPS_FOREIGN_PYTHON to a command that runs an emulated Python; see docs/isas.md")
    return [*command, architecture]


def foreign_path(architecture, name):
    return output(*foreign_python(architecture), "--print", name).strip()


def folder_of(architecture):
    """Holds all that is built or installed for this architecture, so that a second run repeats little."""
    return ROOT / "build/foreign" / architecture


def build_wheel(architecture):
    folder = folder_of(architecture)
    shutil.rmtree(folder / "dist", ignore_errors=True)
    options = [*TARGETS[architecture].cmake_options(), f"-DCPU_OPS_TORCH_DIR={foreign_path(architecture, 'torch-dir')}"]
    output(
        *("uv", "build", "--wheel", "--no-build-isolation", "--python", sys.executable, "--out-dir", folder / "dist"),
        *("-C", f"build-dir={folder / 'cmake'}", "-C", f"cmake.args={';'.join(options)}", ROOT),
        env=os.environ | {"_PYTHON_HOST_PLATFORM": f"linux-{architecture}"},
    )
    (wheel,) = (folder / "dist").glob("*.whl")
    return wheel
