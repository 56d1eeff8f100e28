"""Shows where the instructions of one count went."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.instructions.counter import Block
from benchmarks.instructions.disassembly import CLASSES, disassemble
from benchmarks.instructions.machines import architecture_of

_LEAST_SHARE = 0.002  # Functions and mnemonics with less of the total are left out.


def _short(function: str) -> str:
    """Drops a C++ name's namespaces and parameters."""
    return re.sub(r"\(anonymous namespace\)::|cpu_ops::|^void |\([^()]*\)( const)?(?=$| \[clone)", "", function)[:160]


def profile(program: Path, blocks: list[Block], multiply_adds: int, hottest: int) -> Iterator[str]:
    """Yields lines: the counts by function and class, by mnemonic, and the code of the `hottest` blocks."""
    architecture, code = architecture_of(program), disassemble(program)
    by_function: dict[str, Counter[str]] = defaultdict(Counter)
    by_mnemonic: Counter[str] = Counter()
    for block in blocks:
        for instruction in (code[address] for address in block.addresses):
            by_function[instruction.function][instruction.classify(architecture)] += block.runs
            by_mnemonic[instruction.mnemonic] += block.runs
    least = _LEAST_SHARE * by_mnemonic.total()
    scale = 1000 / multiply_adds

    def row(counts: Counter[str], name: str) -> str:
        return "".join(f"{count * scale:9.2f}" for count in (counts.total(), *map(counts.__getitem__, CLASSES))) + name

    yield "".join(f"{name:>9}" for name in ("all", *CLASSES))
    yield row(sum(by_function.values(), Counter()), "  the whole call")
    for function, counts in sorted(by_function.items(), key=lambda item: -item[1].total()):
        if counts.total() >= least:
            yield row(counts, f"  {_short(function)}")
    yield "  " + ", ".join(f"{name} {count * scale:.2f}" for name, count in by_mnemonic.most_common() if count >= least)

    for block in sorted(blocks, key=lambda block: -block.executed)[:hottest]:
        classes = Counter(code[address].classify(architecture) for address in block.addresses)
        yield f"\n  {block.executed * scale:.2f} in {_short(code[block.addresses[0]].function)}"
        yield f"  {block.runs} runs of " + ", ".join(f"{classes[name]} {name}" for name in CLASSES)
        for address in block.addresses:
            yield f"    {address:x}  {' '.join(code[address].text.partition('<')[0].split())}"
