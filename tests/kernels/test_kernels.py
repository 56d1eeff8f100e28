"""Builds and runs the C++ tests, and looks into the machine code."""

import re
import subprocess
from pathlib import Path

import pytest

import cpu_ops

ROOT = Path(__file__).parents[2]
SANITIZE = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"


def output(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(name, flags, target="kernel_tests"):
    folder = ROOT / "build" / name
    options = ["-DCPU_OPS_TORCH=OFF", "-DCPU_OPS_TESTS=ON", f"-DCMAKE_CXX_FLAGS={flags}"]
    output("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options)
    output("cmake", "--build", folder, "--target", target)
    return folder


@pytest.mark.parametrize(("name", "flags"), [("release", "-O3"), ("sanitized", SANITIZE)])
def test_the_kernel_tests_pass_on_every_isa_of_this_cpu(name, flags):
    report = output(build(name, flags) / "tests/kernels/kernel_tests")
    assert re.findall(r"^(\w+): [1-9]\d* passed, 0 failed$", report, re.MULTILINE) == cpu_ops.available_isas()


@pytest.mark.parametrize(("name", "flags"), [("release", "-O3"), ("unoptimized", "-O0")])
def test_an_isa_exports_its_table_and_nothing_that_could_run_on_another_cpu(name, flags):
    objects = list(build(name, flags, "cpu_ops_core").rglob("isa/*/isa.cpp.o"))
    assert len(objects) >= len(cpu_ops.available_isas())
    for path in objects:
        exported = output("nm", "--extern-only", "--defined-only", "--demangle", "--just-symbols", path).split("\n")
        assert {symbol for symbol in exported if symbol and "personality" not in symbol} == {
            f"cpu_ops::isa::{path.parent.name}"
        }
        assert "init_array" not in output("objdump", "--section-headers", path)
