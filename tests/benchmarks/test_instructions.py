"""The instruction counter, on programs whose counts are known."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.instructions import results
from benchmarks.instructions.cases import CASES
from benchmarks.instructions.counter import Counter
from benchmarks.instructions.disassembly import copy_without_multiplies, disassemble
from benchmarks.instructions.machines import MACHINES, SOURCES, CountError, output
from benchmarks.instructions.profile import profile

ROOT = Path(__file__).parents[2]
TOOLS = {tool for m in MACHINES.values() for tool in (m.architecture.qemu, m.architecture.tool("g++"))}
pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason="needs qemu-user and the cross compilers"),
]

# `work` is 1,000 rounds of 2 multiplies, a vector operation, a load, a store and 2 scalar instructions, and 2 scalar
# instructions round them. It runs before, between and after the markers. The call and the second marker are 3 more.
LOOPS = {
    "neon_bf16": """
        .arch armv8.6-a
        _start: bl work; mov x8, 173; svc 0
                bl work; mov x8, {second}; svc 0
                bl work; mov x0, 0; mov x8, 93; svc 0
        work:   mov x1, 1000
        1:      smmla v0.4s, v1.16b, v2.16b; fmla v3.4s, v4.4s, v4.s[1]; zip1 v1.4s, v1.4s, v2.4s
                ldr q2, [sp]; str q2, [sp]; subs x1, x1, 1; b.ne 1b
                ret
    """,
    # plxv has 8 bytes, but is one instruction.
    "vsx_mma": """
        .abiversion 2; .machine power10; .p2align 7
        _start: bl work; li 0, 64; sc
                bl work; li 0, {second}; sc
                bl work; li 3, 0; li 0, 1; sc
        work:   li 14, 1000
        1:      xvi8ger4pp 0, 32, 33; vmsummbm 3, 0, 1, 3; xxmrghw 32, 32, 33
                plxv 34, 0(1); stxv 34, 0(1); addic. 14, 14, -1; bne 1b
                blr
    """,
}

PEER = """
    #include <cstdio>
    #include "protocol.h"
    using namespace instructions;
    int main(int argc, char** argv) {
      const Command command(argc, argv);
      if (command.lists_variants) return puts(command.name != "bf16" ? "" : command.m == 1 ? "twice once" : "once") < 0;
      const auto x = widen(command.read<uint16_t>("x.bf16")), weight = widen(command.read<uint16_t>("weight.bf16"));
      std::vector<float> out(command.m * kN);
      const int rounds = command.variant == "twice" ? 2 : 1;
      count([&] {  // This computes the first row alone, which is wrong if there are more.
        for (int round = 0; round < rounds; ++round)
          for (int n = 0; n < kN; ++n)
            for (int k = 0; k < kK; ++k) out[n] += x[k] * weight[n * kK + k] / rounds;
      });
      command.write_result(out);
    }
"""


def assemble(folder, isa, second_marker=True):
    architecture = MACHINES[isa].architecture
    getpid = {"aarch64": 172, "ppc64le": 20}[architecture.name]
    source = folder / "loop.s"
    source.write_text(
        ".globl _start" + LOOPS[isa].format(second=architecture.getppid if second_marker else getpid) + "\n"
    )
    output(architecture.tool("g++"), "-nostdlib", "-static", source, "-o", folder / "loop")
    return folder / "loop"


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks.instructions", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    """The arguments that count the program PEER alone."""
    program = tmp_path_factory.mktemp("peer") / "peer"
    program.with_suffix(".cpp").write_text(PEER)
    output("aarch64-linux-gnu-g++", "-O1", "-static", f"-I{SOURCES}", program.with_suffix(".cpp"), "-o", program)
    return "--only-peers", "--peer", f"peer={program}", "--isa", "neon_dotprod", "vsx"


@pytest.mark.parametrize("isa", LOOPS)
def test_a_loop_between_the_markers_is_counted_exactly_and_by_class(tmp_path, isa):
    program = assemble(tmp_path, isa)
    blocks = Counter(MACHINES[isa], tmp_path).count(program)
    assert sum(block.executed for block in blocks) == 7005
    _, whole, work, *_ = profile(program, blocks, multiply_adds=1000, hottest=0)
    assert list(map(float, whole.split()[:6])) == [7005, 2000, 1000, 1000, 1000, 2005]
    assert (work.split()[0], work.split()[-1]) == ("7002.00", "work")


@pytest.mark.parametrize("isa", LOOPS)
def test_a_copy_without_multiplies_differs_in_nothing_else(tmp_path, isa):
    program, copy = assemble(tmp_path, isa), tmp_path / "copy"
    copy_without_multiplies(program, copy)
    pairs = zip(disassemble(program).values(), disassemble(copy).values(), strict=True)
    assert [new.mnemonic for old, new in pairs if new != old] == ["nop", "nop"]
    counter = Counter(MACHINES[isa], tmp_path)
    assert counter.count(copy) == counter.count(program)


def test_a_program_with_one_marker_is_refused(tmp_path):
    with pytest.raises(CountError, match=r"must call getppid\(\) twice, but called it 1 times"):
        Counter(MACHINES["neon_bf16"], tmp_path).count(assemble(tmp_path, "neon_bf16", second_marker=False))


def test_a_peers_best_variant_goes_into_the_page_beside_saved_counts(tmp_path, peer):
    page, old, new = tmp_path / "page.md", tmp_path / "old.json", tmp_path / "new.json"
    page.write_text("Before\n\n| ISA | Case | Kernels |\n| stale |\n\nAfter\n")
    # The peer's saved count is outdated by the one that is taken.
    results.save(old, [results.Count(name, "neon_dotprod", "bf16", 1, "", 2**20, 0) for name in ("saved", "peer")])
    run = benchmark(*peer, "--m", 1, "--load", old, "--save", new, "--update", page)
    assert run.returncode == 0, run.stderr
    twice, once = (count["instructions"] for count in json.loads(new.read_text()))
    assert twice == pytest.approx(2 * once, rel=1e-4)
    assert page.read_text() == (
        "Before\n\n| ISA | Case | Kernels | M = 1 |\n| --- | --- | --- | --: |\n"
        f"| `neon_dotprod` | `bf16` | peer | {1000 * once / 2048**2:.1f} |\n|  |  | saved | **250.0** |\n\nAfter\n"
    )


def test_a_wrong_result_is_refused(peer):
    run = benchmark(*peer, "--case", "bf16", "--m", 2)
    assert run.returncode == 1
    assert run.stderr == "peer (neon_dotprod bf16 2 once) gave a wrong result: a row's relative error is 1\n"


@pytest.mark.slow
def test_our_kernels_give_right_results_and_the_same_counts_without_their_arithmetic(tmp_path):
    counts = []
    for name, options in {"full": (), "quick": ("--quick",)}.items():
        run = benchmark("--m", 4, "--save", tmp_path / name, *options)
        assert run.returncode == 0, run.stderr
        counts.append([count.instructions for count in results.load(tmp_path / name)])
    assert len(counts[0]) == len(MACHINES) * len(CASES)
    assert counts[0] == counts[1]
