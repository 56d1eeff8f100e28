"""Runs the op tests on the cross-built library, under another architecture's own PyTorch and pytest."""

import os
import subprocess
import sys
import zipfile

from tests.foreign.wheels import build_wheel, folder_of, foreign_python
from tests.isas.targets import ROOT, TARGETS, output

TESTS = [
    "tests/ops",
    "tests/weights",
    "tests/prepack",
    "tests/stored",
    "tests/inductor_lowerings/test_any_cpu.py",
    "tests/vllm_plugin/runner/test_runner_ops.py",
    "tests/vllm_plugin/patches/test_missing_ops.py",
]


def run(architecture, pytest_arguments):
    site = folder_of(architecture) / "site"
    if not site.exists():
        # Later releases of Hypothesis have compiled code, which would be for the wrong architecture.
        output("uv", "pip", "install", "--python", sys.executable, "--target", site, "hypothesis~=6.140.0")
    with zipfile.ZipFile(build_wheel(architecture)) as wheel:
        wheel.extract("cpu_ops/libcpu_ops.so", site)

    options = ["-q", "-m", "not native", "--hypothesis-profile=emulated", "-p", "no:cacheprovider", *pytest_arguments]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{site}", "OMP_WAIT_POLICY": "passive"}
    tests = [] if any(argument.startswith("tests/") for argument in pytest_arguments) else TESTS
    command = [*foreign_python(architecture), "-m", "pytest", *tests, *options]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"usage: python -m tests.foreign.ops {'|'.join(TARGETS)} [PYTEST ARGS...]\n\n{__doc__}")
    sys.exit(run(sys.argv[1], sys.argv[2:]))
