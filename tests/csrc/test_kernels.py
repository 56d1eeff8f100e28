"""Builds and runs the C++ tests for this CPU, and looks into the machine code."""

import platform
import re
import sys

import pytest

import cpu_ops
from tests.isas import machine_code
from tests.isas.targets import TARGETS, build_tests, output

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="links statically, and reads ELF files")

HOST = TARGETS.get(platform.machine())
SANITIZE = "-DCMAKE_CXX_FLAGS=-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"


def assert_passes(isas, folder, *flags):
    report = output(folder / "tests/csrc/kernel_tests", *flags)
    assert re.findall(r"^(\w+): [1-9]\d* passed, 0 failed$", report, re.MULTILINE) == isas


@pytest.mark.slow  # CI runs the same sweeps in `make test-isas`.
def test_the_kernel_tests_pass_on_every_isa_of_this_cpu():
    assert_passes(cpu_ops.available_isas(), HOST.build_tests())


def test_the_core_and_the_portable_kernels_pass_under_the_sanitizers():
    assert_passes(["portable"], build_tests("sanitized-portable", SANITIZE, "-DCPU_OPS_ISAS=portable"), "--quick")


@pytest.mark.slow
def test_every_isa_of_this_cpu_passes_under_the_sanitizers():
    # Instrumenting ISAs that this CPU cannot run would only take time.
    isas = cpu_ops.available_isas()
    assert_passes(isas, build_tests("sanitized", SANITIZE, f"-DCPU_OPS_ISAS={';'.join(isas)}"))


def test_threads_share_their_work_with_no_data_race():
    # The core does all the threading, in the same way for every ISA, so the smallest one is enough.
    flags = "-DCMAKE_CXX_FLAGS=-O1 -g1 -fsanitize=thread"
    program = build_tests("thread-sanitized", flags, "-DCPU_OPS_ISAS=portable") / "tests/csrc/kernel_tests"
    # GCC 12's ThreadSanitizer cannot start under the address randomisation of newer kernels. A race exits with 66.
    report = output("setarch", platform.machine(), "--addr-no-randomize", program, "--quick")
    assert re.fullmatch(r"portable: [1-9]\d* passed, 0 failed\n", report)


@pytest.mark.parametrize("optimized", [True, False])
def test_an_isa_exports_its_table_and_nothing_that_could_run_on_another_cpu(optimized):
    folder = HOST.build_tests() if optimized else build_tests("unoptimized", target="cpu_ops_core")
    for isa in HOST.isas:
        assert list(machine_code.linkage_faults(HOST, isa, machine_code.object_file(folder, isa))) == []


def test_tiles_use_their_instruction_and_keep_their_sums_in_registers():
    folder = HOST.build_tests()
    for isa in HOST.isas[:-1]:
        assert list(machine_code.hot_loop_faults(HOST, isa, machine_code.object_file(folder, isa))) == []
