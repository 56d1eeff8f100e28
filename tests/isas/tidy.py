"""Runs clang-tidy on all C++ source, each ISA as its own architecture's compiler would see it."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.isas.targets import ROOT, TARGETS, output

# The compile commands are GCC's, and have an optimisation flag that clang does not know.
_IGNORE_GCC_FLAGS = "--extra-arg=-Wno-ignored-optimization-argument"

jobs = {}
for target in sorted(TARGETS.values(), key=lambda target: not target.is_native):
    folder = ROOT / "build" / ("extension" if target.is_native else target.architecture)
    if not shutil.which(target.tool("g++")):
        print(f"clang-tidy: no compiler for {target.architecture}, so its ISAs are left out")
        continue
    if not target.is_native:
        target.build_tests()
    for entry in json.loads((folder / "compile_commands.json").read_text()):
        if entry["file"].startswith(str(ROOT / "csrc")):
            jobs.setdefault(entry["file"], ["-p", folder, f"--extra-arg=--target={target.triple}"])

with ThreadPoolExecutor(os.cpu_count()) as pool:
    runs = [
        pool.submit(output, "clang-tidy", "--quiet", _IGNORE_GCC_FLAGS, *options, path)
        for path, options in jobs.items()
    ]
if findings := [str(run.exception()) for run in runs if run.exception()]:
    sys.exit("\n".join(findings))
print(f"clang-tidy: {len(jobs)} files are clean")
