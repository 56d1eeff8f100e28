"""Counts the instructions that one call executes under qemu, for each 1,000 multiply-adds, on ARM and Power."""

import argparse
import itertools
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.instructions import results
from benchmarks.instructions.cases import CASES, KEYS
from benchmarks.instructions.machines import MACHINES, CountError, architecture_of, build_driver
from benchmarks.instructions.measure import Bench, Program
from benchmarks.instructions.profile import profile
from benchmarks.instructions.results import OURS, Count

_TABLE = re.compile(r"^\| ISA \| Case \|.*\n(\|.*\n)*", re.MULTILINE)


def _peer(text: str) -> Program:
    name, _, path = text.partition("=")
    if not name or name == OURS or not Path(path).is_file():
        raise argparse.ArgumentTypeError(f"{text!r} must be a name other than {OURS}, '=', and a program's path")
    return Program(name, Path(path).resolve())


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.instructions", description=__doc__)
    add = parser.add_argument
    add("--isa", nargs="+", choices=MACHINES, default=list(MACHINES))
    add("--case", nargs="+", choices=CASES, default=list(CASES))
    add("--m", nargs="+", type=int, default=[1, 4, 16, 128], help="rows of x, or query tokens")
    add("--quick", action="store_true", help="skip the arithmetic of linear layers: the same counts, but unchecked")
    add("--profile", nargs="?", type=int, const=2, metavar="BLOCKS", help="show functions, classes and hottest blocks")
    add("--peer", action="append", type=_peer, default=[], metavar="NAME=PROGRAM", help="also count this program")
    add("--only-peers", action="store_true", help="neither build nor count our kernels")
    add("--save", type=Path, metavar="JSON", help="write the counts that were taken to this new file")
    add("--load", nargs="+", type=Path, default=[], metavar="JSON", help="add saved counts to the table")
    add("--update", type=Path, metavar="PAGE", help="replace the table in this Markdown page")
    arguments = parser.parse_args()
    if not all(1 <= m <= KEYS for m in arguments.m):
        parser.error(f"--m must be from 1 to {KEYS}")
    if arguments.save and arguments.save.exists():
        parser.error(f"{arguments.save} exists already")
    if arguments.update and not (arguments.update.is_file() and _TABLE.search(arguments.update.read_text())):
        parser.error(f"{arguments.update} has no table of counts to replace")
    return arguments


def _programs(arguments: argparse.Namespace) -> Iterator[tuple[str, Program]]:
    """Yields each ISA that was asked for, with each program that is built for its architecture."""
    for architecture in dict.fromkeys(MACHINES[isa].architecture for isa in arguments.isa):
        isas = [isa for isa in arguments.isa if MACHINES[isa].architecture == architecture]
        peers = [peer for peer in arguments.peer if architecture_of(peer.path) == architecture]
        ours = [] if arguments.only_peers else [Program(OURS, build_driver(architecture, isas))]
        yield from itertools.product(isas, ours + peers)


def _take_counts(arguments: argparse.Namespace, bench: Bench) -> list[Count]:
    counts = []
    for (isa, program), case, m in itertools.product(_programs(arguments), arguments.case, arguments.m):
        for count, blocks in bench.measure(program, isa, case, m):
            counts.append(count)
            print(f"{isa} {case} M={m} {program.name} ({count.variant}): {count.per_thousand:.2f}", flush=True)
            if arguments.profile is not None:
                lines = profile(program.path, blocks, CASES[case].multiply_adds(m), arguments.profile)
                print(*lines, "", sep="\n", flush=True)
            if arguments.save:
                results.save(arguments.save, counts)  # A full run is long, so an interrupted one keeps what it has.
    return counts


def _load(arguments: argparse.Namespace) -> list[Count]:
    """Returns the saved counts of the cells that were asked for."""
    saved = [count for path in arguments.load for count in results.load(path)]
    cells = set(itertools.product(arguments.isa, arguments.case, arguments.m))
    return [count for count in saved if (count.isa, count.case, count.m) in cells]


def main() -> None:
    arguments = _parse()
    saved = _load(arguments)
    with tempfile.TemporaryDirectory() as folder:
        counts = _take_counts(arguments, Bench(Path(folder), arguments.quick))
    # A new count replaces a saved one, which may be lower and would hide it.
    taken = {(count.program, count.isa, count.case, count.m) for count in counts}
    table = results.table(counts + [old for old in saved if (old.program, old.isa, old.case, old.m) not in taken])
    print(f"\nInstructions for each 1,000 multiply-adds\n\n{table}", end="")
    if arguments.update:
        arguments.update.write_text(_TABLE.sub(lambda _: table, arguments.update.read_text(), count=1))


if __name__ == "__main__":
    try:
        main()
    except CountError as error:
        sys.exit(str(error))
