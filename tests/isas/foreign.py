"""Cross-builds the whole extension, and runs the op tests on it under that architecture's own PyTorch.

CPU_OPS_FOREIGN_PYTHON names a command such that `COMMAND ARCH ARGS...` runs that Python, with torch and pytest, and
`COMMAND ARCH --print torch-dir` prints where its torch is.
"""

import os
import shlex
import shutil
import subprocess
import sys

from tests.isas.targets import ROOT, TARGETS, build, output

TESTS = [
    "tests/ops",
    "tests/weights",
    "tests/prepack",
    "tests/inductor_lowerings/test_any_cpu.py",
    "tests/vllm_plugin/test_runner_ops.py",
    "tests/vllm_plugin/test_stock_ops.py",
]


def run(python, target, pytest_arguments):
    python = [*python, target.architecture]
    torch = output(*python, "--print", "torch-dir").strip()
    folder = build(f"extension-{target.architecture}", *target.cmake_options(), f"-DCPU_OPS_TORCH_DIR={torch}")
    site = folder / "site"
    if not site.exists():
        # Later releases of Hypothesis have compiled code, which would be for the wrong architecture.
        output("uv", "pip", "install", "--python", sys.executable, "--target", site, "hypothesis~=6.140.0")
    (site / "cpu_ops").mkdir(exist_ok=True)
    shutil.copy(folder / "csrc/torch/libcpu_ops.so", site / "cpu_ops")

    options = ["-q", "-m", "not native", "--hypothesis-profile=emulated", "-p", "no:cacheprovider", *pytest_arguments]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{site}", "OMP_WAIT_POLICY": "passive"}
    tests = [] if any(argument.startswith("tests/") for argument in pytest_arguments) else TESTS
    return subprocess.run([*python, "-m", "pytest", *tests, *options], cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    command = shlex.split(os.environ.get("CPU_OPS_FOREIGN_PYTHON", ""))
    if not command or len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"usage: python -m tests.isas.foreign {'|'.join(TARGETS)} [PYTEST ARGS...]\n\n{__doc__}")
    sys.exit(run(command, TARGETS[sys.argv[1]], sys.argv[2:]))
