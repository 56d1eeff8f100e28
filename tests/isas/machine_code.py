"""Checks on the disassembly and the symbols of an ISA's object file. They need no CPU that can run that ISA.

`python -m tests.isas.machine_code` counts the instructions in the inner loop of each ISA's largest microkernels.
`--mca` adds the cycles that llvm-mca predicts for them.
"""

import functools
import os
import re
import sys
from dataclasses import dataclass

from tests.isas.targets import TARGETS, output

# The demangled names of the microkernels. The groups are the dtype, then MR, then NR in panels.
_FLOAT_MICROKERNEL = r".*::microkernel<.*?(float|BFloat16|Float16), (\d+), (\d+)>"
# Here they are the family of tiles, the Dot, MR, whether the inner loop is a whole span, and the source of B.
_QUANTIZED_MICROKERNEL = (
    r".*::span_microkernel<.*?(\w+)Tiles<.*?(\w+)Dot<.*>, (\d+), [^<]*Round\{\d+(, true)?[^<]*?(Stored|Unpacked)B<"
)

# The instruction that must do a float microkernel's arithmetic, and how many multiply-adds one of them does.
_FLOAT32 = {
    "avx2": (r"vfmadd231ps .*ymm", 8),
    "avx2_vnni": (r"vfmadd231ps .*ymm", 8),
    "avx512": (r"vfmadd231ps .*zmm", 16),
    "avx512_vnni": (r"vfmadd231ps .*zmm", 16),
    "avx512_bf16": (r"vfmadd231ps .*zmm", 16),
    "neon": (r"fmla v", 4),
    "neon_dotprod": (r"fmla v", 4),
    "neon_bf16": (r"fmla v", 4),
    "vsx": (r"xvmaddasp ", 4),
    "vsx_mma": (r"xvf32gerpp ", 16),
}
# The same for bfloat16, on the ISAs that do not widen it to float32.
_BFLOAT16 = {"avx512_bf16": (r"vdpbf16ps .*zmm", 32), "neon_bf16": (r"bfmmla ", 16), "vsx_mma": (r"xvbf16ger2pp ", 32)}
# The multiply instructions for words of int8 and of int16.
_INTEGER = {
    "avx2": ("vpmaddubsw .*ymm", "vpmaddwd .*ymm"),
    "avx2_vnni": ("vpdpbusd .*ymm", "vpdpwssd .*ymm"),
    "avx512": ("vpmaddubsw .*zmm", "vpmaddwd .*zmm"),
    "avx512_vnni": ("vpdpbusd .*zmm", "vpdpwssd .*zmm"),
    "avx512_bf16": ("vpdpbusd .*zmm", "vpdpwssd .*zmm"),
    "neon": ("smull2 ", "smlal2 "),
    "neon_dotprod": ("sdot ", "smlal2 "),
    "neon_bf16": ("smmla ", "smlal2 "),
    "vsx": ("vmsummbm ", "vmsumshm "),
    "vsx_mma": ("xvi8ger4pp ", "xvi16ger2pp "),
}
_FLOAT16_CONVERSION = {"x86_64": "vcvtph2ps", "aarch64": "fcvtl", "ppc64le": "xvcvhpsp"}

_PREFETCH = r"prefetch|prfm|dcbt"
# A conditional branch. The group is its target address.
_BRANCH = r"(?:j(?!mp)\w+|b\.\w+|cbn?z|tbn?z|b(?:dnz|ne|eq|lt|le|gt|ge)[+-]?) (?:.*[ ,])?([0-9a-f]+)$"

# Signs that a loop has run out of registers: it stores a vector, loads one from the stack, or moves a matrix
# accumulator to or from the vector registers.
_SPILL = {
    "x86_64": r"v?mov\w+ %[xyz]mm\d+,.*\(|\(%rsp\),%[xyz]mm",
    "aarch64": r"st(r|p|ur|1) \{?[qdsv]\d|ld\w+ \{?[qdsv]\d.*\[(sp|x29)",
    "ppc64le": r"p?st(xv|vx)|p?lxv\w* .*\(r1\)|xxm[tf]acc",
}
# The same for a quantised microkernel, which may load its many constants from the stack, but stores nothing there.
_STORE_TO_STACK = {
    "x86_64": r"%[yz]mm\d+,.*\(%r[sb]p\)",
    "aarch64": r"st\w+ \{?[qv]\d.*\[(sp|x29)",
    "ppc64le": r"p?stxv\w* .*\(r1\)",
}
_JUMP = r"j\w+ |b(?:\.\w+|dnz|ne|eq|lt|le|gt|ge|lr)?[+-]?(?: |$)|cbn?z|tbn?z|ret"

_MCA_CPUS = {
    "avx2": "znver3",
    "avx2_vnni": "alderlake",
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
    """The inner loop of one microkernel. `dtype` is that of its B operand."""

    dtype: str
    rows: int
    columns: int
    code: list[str]

    @property
    def name(self):
        return f"{self.dtype} {self.rows}x{self.columns}"

    def matching(self, pattern):
        return [line for line in self.code if re.search(pattern, line)]

    def multiply(self, isa):
        """Returns the instruction that a float loop should use, and how many multiply-adds one of them does."""
        return _BFLOAT16[isa] if self.dtype == "BFloat16" and isa in _BFLOAT16 else _FLOAT32[isa]


def object_file(folder, isa):
    return next(folder.rglob(f"isa/{isa}/isa.cpp.o"))


@functools.lru_cache(maxsize=2)
def _functions(target, path):
    return output(target.tool("objdump"), "--disassemble", "--demangle", "--no-show-raw-insn", path).split("\n\n")


def _code_by_function(target, path, pattern):
    """For each function whose name matches `pattern`, yields the match and its instructions, by their addresses."""
    for function in _functions(target, path):
        if name := re.match(pattern, function.partition(">(")[0] + ">"):
            # This strips objdump's comments. On x86 they start with "# ". On ARM, "#" with no space is an immediate.
            lines = re.findall(r"^ *([0-9a-f]+):\t(.*?) *(?:(?:# |<|//).*)?$", function, re.MULTILINE)
            yield name, {int(address, 16): " ".join(text.split()) for address, text in lines}


def _prefetching_loops(code):
    """A loop is the code from a backward branch's target to that branch. A float microkernel's main loop always
    prefetches, which tells it from the loop over the remainder of K."""
    loops = [
        [text for at, text in code.items() if int(branch[1], 16) <= at <= address]
        for address, line in code.items()
        if (branch := re.match(_BRANCH, line))
    ]
    return [loop for loop in loops if any(re.match(_PREFETCH, line) for line in loop)]


def _busiest_block(code, pattern):
    """Returns the run of instructions with no jump into it or out of it in which most match, up to its last match."""
    targets = {int(jump[1], 16) for line in code.values() if (jump := re.match(rf"(?:{_JUMP}).*?\b([0-9a-f]+)$", line))}
    blocks = [[]]
    for address, line in code.items():
        if address in targets:
            blocks.append([])
        blocks[-1].append(line)
        if re.match(_JUMP, line):
            blocks.append([])
    matches = [[i for i, line in enumerate(block) if re.search(pattern, line)] for block in blocks]
    block, at = max(zip(blocks, matches, strict=True), key=lambda pair: len(pair[1]))
    return block[: at[-1] + 1] if at else []


def _shortest(loops, pattern):
    """Returns the innermost loop that has a matching instruction, or an empty list if none has."""
    return min((loop for loop in loops if any(re.search(pattern, line) for line in loop)), key=len, default=[])


def float_loops(target, path):
    for name, code in _code_by_function(target, path, _FLOAT_MICROKERNEL):
        loops = _prefetching_loops(code)
        yield Loop(name[1], int(name[2]), int(name[3]) * 16, _shortest(loops, r"fm(add|la)|madd|ger|dot|dpbf|mmla"))


@dataclass(frozen=True)
class QuantizedLoop:
    """The inner loop of one quantised microkernel, which has no branch in it, and its multiply instruction."""

    name: str
    dot: str
    rows: int
    is_span: bool
    instruction: str
    code: list[str]

    matching = Loop.matching


def quantized_loops(target, isa, path):
    for name, code in _code_by_function(target, path, _QUANTIZED_MICROKERNEL):
        tiles, dot, rows, is_span, source = name.groups()
        # One row takes POWER10's vector instructions, unless it is bfloat16.
        by = "vsx" if isa == "vsx_mma" and rows == "1" and dot != "BFloat16" else isa
        floats = {"Float": _FLOAT32, "BFloat16": _BFLOAT16}
        instruction = floats[dot][by][0] if dot in floats else _INTEGER[by][dot == "Int16"]
        label = f"{tiles} {dot} {rows} rows, {source.lower()}"
        yield QuantizedLoop(label, dot, int(rows), bool(is_span), instruction, _busiest_block(code, instruction))


def hot_loop_faults(target, isa, path):
    """Yields a message for each microkernel that is missing, lacks its multiply instruction, or spills registers."""
    yield from _float_loop_faults(target, isa, path)
    yield from _quantized_loop_faults(target, isa, path)


def _float_loop_faults(target, isa, path):
    loops = list(float_loops(target, path))
    if len({loop.dtype for loop in loops}) != 3:
        yield "the float microkernels of some dtype were not found"
    for loop in loops:
        instruction, width = loop.multiply(isa)
        # Every iteration covers at least two values of K.
        if len(loop.matching(instruction)) * width < 2 * loop.rows * loop.columns:
            yield f"{loop.name} has {len(loop.matching(instruction))} of `{instruction}`"
        if loop.dtype == "Float16" and not loop.matching(_FLOAT16_CONVERSION[target.architecture]):
            yield f"{loop.name} does not convert with {_FLOAT16_CONVERSION[target.architecture]}"
        if spills := loop.matching(_SPILL[target.architecture]):
            yield f"{loop.name} spills: {'; '.join(spills[:3])}"


def _quantized_loop_faults(target, isa, path):
    loops = list(quantized_loops(target, isa, path))
    if not {"Float", "Int16"} < {loop.dot for loop in loops}:
        yield "the quantised microkernels of some Dot were not found"
    for loop in loops:
        if len(loop.matching(loop.instruction)) < 2 * loop.rows:
            yield f"{loop.name} has no loop of `{loop.instruction}`"
        # A few loops on x86 need every register. They may have one store, or one for each 200 instructions.
        if len(spills := loop.matching(_STORE_TO_STACK[target.architecture])) > max(1, len(loop.code) // 200):
            yield f"{loop.name} spills: {'; '.join(spills[:3])}"


def linkage_faults(target, isa, path):
    """Yields a message if the object exports anything but its table, or has a static initialiser.

    The linker could give an exported function to another ISA's code, and an initialiser runs on every CPU.
    """
    symbols = output(target.tool("nm"), "--extern-only", "--defined-only", "--demangle", "--just-symbols", path)
    exported = [symbol for symbol in symbols.splitlines() if "personality" not in symbol]
    if exported != [f"cpu_ops::isa::{isa}"]:
        yield f"exports {exported}"
    if "init_array" in output(target.tool("objdump"), "--section-headers", path):
        yield "has a static initialiser"


def _cycles(target, isa, loop):
    """Describes llvm-mca's cycles for one iteration, and the fewest that the execution ports would allow.

    A gap between the two points to a chain of dependent instructions.
    """
    code = "\n".join(line for line in loop.code if not re.match(_BRANCH, line))
    if target.architecture == "ppc64le":
        # LLVM knows some of objdump's mnemonics only by their older names, and wants a % before each register.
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


def _describe(isa, loop, instruction):
    multiplies = len(loop.matching(instruction))
    return f"{isa} {loop.name}: {multiplies} multiplies to {len(loop.code) - multiplies} others"


def _print_largest_loops(target, isa, path, with_mca):
    floats = list(float_loops(target, path))
    for dtype in ("float", "BFloat16", "Float16"):
        loop = max((loop for loop in floats if loop.dtype == dtype), key=lambda loop: (loop.rows, loop.columns))
        print(_describe(isa, loop, loop.multiply(isa)[0]) + (_cycles(target, isa, loop) if with_mca else ""))
    quantized = list(quantized_loops(target, isa, path))
    for dot in sorted({loop.dot for loop in quantized} - {"Float", "BFloat16"}):
        for is_span in (False, True):
            if loops := [loop for loop in quantized if (loop.dot, loop.is_span) == (dot, is_span)]:
                loop = min(loops, key=lambda loop: (-loop.rows, len(loop.code)))
                fold = ", for spans of one round" * is_span
                print(_describe(isa, loop, loop.instruction) + fold + (_cycles(target, isa, loop) if with_mca else ""))


if __name__ == "__main__":
    for target in TARGETS.values():
        folder = target.build_tests()
        for isa in target.isas[:-1]:  # The last is `portable`, whose instructions are up to the compiler.
            _print_largest_loops(target, isa, object_file(folder, isa), "--mca" in sys.argv)
