"""Runs the kernel tests on every ISA: natively if this CPU has it, or else on the oldest emulated CPU that does."""

import argparse
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.isas import machine_code
from tests.isas.targets import TARGETS, output


def run_isa(target, folder, isa, native):
    """Checks and tests one ISA. Returns how it ran, how many tests passed, and a list of what went wrong."""
    program, path = folder / "tests/csrc/kernel_tests", machine_code.object_file(folder, isa)
    faults = list(machine_code.linkage_faults(target, isa, path))
    if isa != "portable":
        faults += machine_code.hot_loop_faults(target, isa, path)
    emulator = next((cpu for cpu in target.cpus if isa in (cpu.best_isa, cpu.also_runs)), target.cpus[0]).command()
    if isa not in native and not emulator:
        return "skipped", 0, faults
    command = [program] if isa in native else [*emulator, program, "--quick", "--no-threads"]
    try:
        report = output(*command, "--isa", isa)
    except RuntimeError as error:
        faults.append(report := str(error))
    passed = re.search(rf"^{isa}: (\d+) passed", report, re.MULTILINE)
    return "native" if isa in native else "emulated", int(passed[1]) if passed else 0, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("isas", nargs="*", help="the ISAs to test (default: all)")
    parser.add_argument("--require-all", action="store_true", help="fail if anything is skipped")
    arguments = parser.parse_args()
    known = {isa for target in TARGETS.values() for isa in target.isas}
    if unknown := set(arguments.isas) - known:
        parser.error(f"no ISA {', '.join(unknown)}; there are {', '.join(sorted(known))}")

    runs, choices, faults, skipped = {}, [], [], []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for target in TARGETS.values():
            isas = [isa for isa in target.isas if isa in (arguments.isas or known)]
            folder = target.build_tests() if isas and shutil.which(target.tool("g++")) else None
            program = folder and folder / "tests/csrc/kernel_tests"
            native = output(program, "--list").split() if folder and target.is_native else []
            for isa in isas:
                name = isa if isa != "portable" or target.is_native else f"portable/{target.architecture}"
                runs[name] = folder and pool.submit(run_isa, target, folder, isa, native)
            for cpu in () if arguments.isas else target.cpus:
                choices.append(
                    (cpu, folder and cpu.command() and pool.submit(output, *cpu.command(), program, "--list"))
                )

        for name, run in runs.items():
            mode, passed, problems = run.result() if run else ("skipped", 0, [])
            print(f"{name} {mode} {passed} passed", flush=True)
            faults += [f"{name}: {problem}" for problem in problems]
            skipped += [name] if mode == "skipped" else []
        for cpu, listing in choices:
            chosen = listing.result().split()[0] if listing else None
            print(f"On {cpu.name}: {f'chooses {chosen}' if chosen else 'not tried'}")
            faults += [f"{cpu.name} should get {cpu.best_isa}"] if chosen not in (None, cpu.best_isa) else []
            skipped += [] if chosen else [cpu.name]

    if skipped:
        hint = f"No compiler or emulator for {', '.join(skipped)}; docs/isas.md lists what to install."
        faults.append(hint) if arguments.require_all else print(hint)
    sys.exit("\n".join(faults) or 0)


main()
