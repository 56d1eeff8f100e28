"""Builds the core with clang: for this machine, where it is also tested, and for macOS on arm64, through Zig."""

import platform
import sys

from tests.isas.targets import ROOT, TARGETS, build_tests, output

native = build_tests("clang", *TARGETS[platform.machine()].cmake_options("clang++"))
print(output(native / "tests/csrc/kernel_tests"), end="")

# Zig does not accept clang's -march, so this wrapper replaces it by -mcpu, and keeps the features that follow it.
driver = ROOT / "build/zig-macos-c++"
driver.write_text(f"""#!/usr/bin/env bash
exec {sys.executable} -m ziglang c++ -target aarch64-macos "${{@/-march=armv8.2-a/-mcpu=apple_m1}}"
""")
archiver = ROOT / "build/zig-ar"
archiver.write_text(f'#!/usr/bin/env bash\nexec {sys.executable} -m ziglang ar "$@"\n')
for script in (driver, archiver):
    script.chmod(0o755)
options = [
    f"-DCMAKE_CXX_COMPILER={driver}",
    f"-DCMAKE_AR={archiver}",
    "-DCMAKE_RANLIB=true",
    "-DCMAKE_BUILD_TYPE=Release",
]
macos = build_tests("macos", "-DCMAKE_SYSTEM_NAME=Darwin", "-DCMAKE_SYSTEM_PROCESSOR=arm64", *options)
magic = (macos / "tests/csrc/kernel_tests").read_bytes()[:8]
assert magic == bytes.fromhex("cffaedfe0c000001"), "not a Mach-O program for arm64"
print(
    "macOS arm64: compiled and linked", ", ".join(sorted(path.parent.name for path in macos.rglob("isa/*/isa.cpp.o")))
)
