"""Checks on an ISA's object file, which need no CPU that can run it.

`python -m tests.isas.machine_code` prints the hot loop of each ISA's tallest tile; `--mca` adds llvm-mca's view of it.
"""

import os
import re
import sys
from dataclasses import dataclass

from tests.isas.targets import TARGETS, output

# The instruction that must do a tile's arithmetic, and the multiply-adds in one of them.
_FLOAT32 = {
    "avx2": (r"vfmadd231ps .*ymm", 8),
    "avx512": (r"vfmadd231ps .*zmm", 16),
    "avx512_vnni": (r"vfmadd231ps .*zmm", 16),
    "avx512_bf16": (r"vfmadd231ps .*zmm", 16),
    "neon": (r"fmla v", 4),
    "neon_dotprod": (r"fmla v", 4),
    "neon_bf16": (r"fmla v", 4),
    "vsx": (r"xvmaddasp ", 4),
    "vsx_mma": (r"xvf32gerpp ", 16),
}
_BFLOAT16 = {"avx512_bf16": (r"vdpbf16ps .*zmm", 32), "neon_bf16": (r"bfmmla ", 16), "vsx_mma": (r"xvbf16ger2pp ", 32)}
# For 8-bit and for 4-bit codes.
_INTEGER = {
    "avx2": ("vpmaddwd .*ymm", "vpmaddubsw .*ymm"),
    "avx512": ("vpmaddwd .*zmm", "vpmaddubsw .*zmm"),
    "avx512_vnni": ("vpdpbusd .*zmm",) * 2,
    "avx512_bf16": ("vpdpbusd .*zmm",) * 2,
    "neon": ("smull2 ",) * 2,
    "neon_dotprod": ("sdot ",) * 2,
    "neon_bf16": ("smmla ",) * 2,
    "vsx": ("vmsummbm ",) * 2,
    "vsx_mma": ("xvi8ger4pp ",) * 2,
}
_FLOAT16_CONVERSION = {"x86_64": "vcvtph2ps", "aarch64": "fcvtl", "ppc64le": "xvcvhpsp"}

_PREFETCH = r"prefetch|prfm|dcbt"
_BRANCH = r"(?:j(?!mp)\w+|b\.\w+|cbn?z|tbn?z|b(?:dnz|ne|eq|lt|le|gt|ge)[+-]?) (?:.*[ ,])?([0-9a-f]+)$"

# A tile's loop has no business storing a vector, reading one from the stack, or moving a matrix accumulator.
_SPILL = {
    "x86_64": r"v?mov\w+ %[xyz]mm\d+,.*\(|\(%rsp\),%[xyz]mm",
    "aarch64": r"st(r|p|ur|1) \{?[qdsv]\d|ld\w+ \{?[qdsv]\d.*\[(sp|x29)",
    "ppc64le": r"p?st(xv|vx)|p?lxv\w* .*\(r1\)|xxm[tf]acc",
}

_MCA_CPUS = {
    "avx2": "znver3",
    "avx512": "znver4",
    "avx512_vnni": "icelake-server",
    "avx512_bf16": "znver4",
    "neon": "cortex-a72",
    "neon_dotprod": "neoverse-n1",
    "neon_bf16": "neoverse-v1",
    "vsx": "pwr9",
    "vsx_mma": "pwr10",
}


@dataclass(frozen=True)
class Loop:
    dtype: str
    rows: int
    columns: int
    code: list[str]

    def matching(self, pattern):
        return [line for line in self.code if re.search(pattern, line)]

    def multiply(self, isa):
        if self.dtype != "BFloat16" or isa not in _BFLOAT16:
            return _FLOAT32[isa]
        return (r"bfdot ", 8) if isa == "neon_bf16" and self.rows == 1 else _BFLOAT16[isa]


def object_file(folder, isa):
    return next(folder.rglob(f"isa/{isa}/isa.cpp.o"))


def _loops_by_function(target, path, pattern):
    """For each function whose name matches, the match and the loops in it that prefetch."""
    listing = output(target.tool("objdump"), "--disassemble", "--demangle", "--no-show-raw-insn", path)
    for function in listing.split("\n\n"):
        if not (name := re.match(pattern, function)):
            continue
        # A comment starts with # on x86, where on ARM an immediate does.
        lines = re.findall(r"^ *([0-9a-f]+):\t(.*?) *(?:(?:# |<|//).*)?$", function, re.MULTILINE)
        code = {int(address, 16): " ".join(text.split()) for address, text in lines}
        loops = [
            [text for at, text in code.items() if int(branch[1], 16) <= at <= address]
            for address, line in code.items()
            if (branch := re.match(_BRANCH, line))
        ]
        yield name, [loop for loop in loops if any(re.match(_PREFETCH, line) for line in loop)]


def _shortest(loops, pattern):
    return min((loop for loop in loops if any(re.search(pattern, line) for line in loop)), key=len, default=[])


def hot_loops(target, path):
    for name, loops in _loops_by_function(target, path, r".*run_tiles<.*?(float|BFloat16|Float16), (\d+), (\d+)>"):
        yield Loop(name[1], int(name[2]), int(name[3]) * 16, _shortest(loops, r"fm(add|la)|madd|ger|dot|dpbf|mmla"))


def integer_loops(target, isa, path):
    """Each with the instruction that it should have. Where ShortSums is used, `run` has a copy of the loop."""
    for name, loops in _loops_by_function(
        target, path, r".*IntegerTiles<.*?Code\)(\d)>::(?:add_piece|run)<(\d+), (\d+)>"
    ):
        code, rows, panels = map(int, name.groups())
        instruction = "sdot " if isa == "neon_bf16" and rows == 1 else _INTEGER[isa][code]
        if "add_piece" in name[0] or "maddubs" in instruction:
            yield Loop(("int8", "int4")[code], rows, panels * 16, _shortest(loops, instruction)), instruction


def hot_loop_faults(target, isa, path):
    yield from integer_loop_faults(target, isa, path)
    loops = list(hot_loops(target, path))
    if len({loop.dtype for loop in loops}) != 3:
        yield "tiles of some dtype are missing"
    for loop in loops:
        tile = f"{loop.dtype} {loop.rows}x{loop.columns}"
        instruction, width = loop.multiply(isa)
        # Every round of a loop is at least two deep.
        if len(loop.matching(instruction)) * width < 2 * loop.rows * loop.columns:
            yield f"{tile} has {len(loop.matching(instruction))} of `{instruction}`"
        if loop.dtype == "Float16" and not loop.matching(_FLOAT16_CONVERSION[target.architecture]):
            yield f"{tile} does not convert with {_FLOAT16_CONVERSION[target.architecture]}"
        if spills := loop.matching(_SPILL[target.architecture]):
            yield f"{tile} spills: {'; '.join(spills[:3])}"


def integer_loop_faults(target, isa, path):
    loops = list(integer_loops(target, isa, path))
    if len({loop.dtype for loop, _ in loops}) != 2:
        yield "integer tiles are missing"
    for loop, instruction in loops:
        tile = f"{loop.dtype} {loop.rows}x{loop.columns}"
        if not loop.code:
            yield f"{tile} has no loop of `{instruction}`"
        if any(other.rows == loop.rows and other.columns > loop.columns for other, _ in loops):
            continue  # It gets at most a few panels, at the edge of a weight.
        # ShortSums keeps its int32 sums in memory, and loads and stores each once for a chunk.
        meant = loop.rows * loop.columns // _FLOAT32[isa][1] if "maddubs" in instruction else 0
        if len(spills := loop.matching(_SPILL[target.architecture])) > 2 * meant:
            yield f"{tile} spills: {'; '.join(spills[:3])}"


def linkage_faults(target, isa, path):
    """Anything but the table could be picked by the linker for another ISA's use, or run before the CPU is known."""
    symbols = output(target.tool("nm"), "--extern-only", "--defined-only", "--demangle", "--just-symbols", path)
    exported = [symbol for symbol in symbols.splitlines() if "personality" not in symbol]
    if exported != [f"cpu_ops::isa::{isa}"]:
        yield f"exports {exported}"
    if "init_array" in output(target.tool("objdump"), "--section-headers", path):
        yield "has a static initialiser"


def _cycles(target, isa, loop):
    """llvm-mca's cycles for a round, and the least that the pipes alone would allow. A gap is a dependency chain."""
    code = "\n".join(line for line in loop.code if not re.match(_BRANCH, line))
    if target.architecture == "ppc64le":
        # LLVM knows these by their older names.
        code = re.sub(r"xxmr (\w+),(\w+)", r"xxlor \1,\2,\2", code.replace("dcbtct", "dcbt").replace("dmx", "x"))
        code = re.sub(r"\b(vs|r|cr|a|v|f)(\d+)\b", r"%\1\2", code).replace("%a", "%acc")
    report = output(
        os.environ.get("LLVM_MCA", "llvm-mca"),
        f"-mtriple={target.triple}",
        f"-mcpu={_MCA_CPUS[isa]}",
        "-iterations=500",
        input=code,
    )
    total, pipes = (
        float(re.search(rf"{label}: +([\d.]+)", report)[1]) for label in ("Total Cycles", "Block RThroughput")
    )
    return f", {total / 500:.1f} cycles on {_MCA_CPUS[isa]} where the pipes allow {pipes}"


if __name__ == "__main__":
    for target in TARGETS.values():
        folder = target.build_tests()
        for isa in target.isas[:-1]:
            loops = list(hot_loops(target, object_file(folder, isa)))
            for dtype in ("float", "BFloat16", "Float16"):
                loop = max((loop for loop in loops if loop.dtype == dtype), key=lambda loop: (loop.rows, loop.columns))
                count = len(loop.matching(loop.multiply(isa)[0]))
                line = (
                    f"{isa} {dtype} {loop.rows}x{loop.columns}: {count} multiplies to {len(loop.code) - count} others"
                )
                print(line + (_cycles(target, isa, loop) if "--mca" in sys.argv else ""))
            integers = sorted(
                integer_loops(target, isa, object_file(folder, isa)), key=lambda x: (x[0].rows, x[0].columns)
            )
            for dtype, (loop, instruction) in {
                loop.dtype: (loop, instruction) for loop, instruction in integers
            }.items():
                count = len(loop.matching(instruction))
                print(
                    f"{isa} {dtype} {loop.rows}x{loop.columns}: {count} multiplies to {len(loop.code) - count} others"
                )
