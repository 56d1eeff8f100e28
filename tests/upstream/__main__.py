"""Tells what differs between two releases of vLLM, in all that the plugin imports, overrides, patches or follows.

It reads source, and starts no engine. docs/internals/new-vllm.md says what to do with the result.
"""

import argparse
import collections
import difflib
import importlib.util
import subprocess
import sys
from pathlib import Path

from tests.upstream import uses
from tests.upstream.source import Source

_WHEELS = Path(__file__).parents[2] / "build/vllm-wheels"
_GONE, _SIGNATURE, _SOURCE, _ADDED = HEADINGS = (
    "Names that only one release has",
    "Changed signatures",
    "Changed source",
    "New members of classes that we extend",
)


def installed():
    return Path(importlib.util.find_spec("vllm").origin).parents[1]


def located(release):
    """Takes a wheel, a folder that holds `vllm/`, or a version, whose wheel it downloads."""
    path = Path(release)
    if (path / "vllm/__init__.py").is_file() or (path.suffix == ".whl" and path.is_file()):
        return path
    if not release[:1].isdigit():
        raise argparse.ArgumentTypeError(f"{release} is not a wheel, a folder that holds vllm/, or a version")
    if not any((folder := _WHEELS / release).glob("*.whl")):
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder, f"vllm=={release}"]
        if subprocess.run([sys.executable, "-m", "pip", "download", *options]).returncode != 0:
            raise argparse.ArgumentTypeError(f"found no wheel of vLLM {release}")
    return next(folder.glob("*.whl"))


def _diff(before, after, context):
    _, _, *lines = difflib.unified_diff(before, after, n=context, lineterm="")
    return [f"{line[0]} {line[1:]}" for line in lines if not line.startswith("@@")]


def differences(path, hows, old, new):
    """Yields a heading and lines of detail, for each way in which one name differs."""
    before, after = old.find(path), new.find(path)
    if not (before and after):
        has, lacks, which = (old, new, "new") if before else (new, old, "old")
        owner, _, name = path.partition(":")[2].rpartition(".")
        if not owner or lacks.find(path.removesuffix(f".{name}")):  # A missing class speaks for its members.
            hint = None if owner else lacks.likeliest(name, has)
            detail = f"The {which} release lacks it." if before or after else "Both releases lack it."
            yield _GONE, [detail + (f" There, see {hint}" if hint else "")]
        return
    if before.signature != after.signature:
        yield _SIGNATURE, _diff(before.signature, after.signature, context=0)
    # A class that we extend is compared member by member, even if a patch puts ours in its place.
    is_replaced = hows & {uses.OVERRIDES, uses.PATCHES, uses.FOLLOWS} and uses.EXTENDS not in hows
    if is_replaced and old.lines(before) != new.lines(after):
        yield _SOURCE, _diff(old.lines(before), new.lines(after), context=1)
    if uses.EXTENDS in hows and (added := new.members(after).keys() - old.members(before).keys()):
        yield _ADDED, [", ".join(sorted(added))]


def compare(old, new):
    """Returns how many names were compared, and under each heading the detail of each name that differs."""
    users = collections.defaultdict(list)
    for how, path, module in sorted(uses.of_plugin(old, new)):
        users[path].append((how, module))
    report = {heading: {} for heading in HEADINGS}
    for path in sorted(users):
        for heading, detail in differences(path, {how for how, _ in users[path]}, old, new):
            closest = [x for x in users[path] if x[0] != uses.IMPORTS] or users[path][:1]
            report[heading][path] = ["; ".join(f"{module} {how} it" for how, module in closest), *detail]
    return len(users), report


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.upstream", description=__doc__)
    parser.add_argument("new", type=located, help="a wheel, a folder that holds vllm/, or a version such as 0.37.0")
    parser.add_argument("--old", type=located, help="likewise; the installed vLLM by default")
    arguments = parser.parse_args()
    count, report = compare(Source(arguments.old or installed()), Source(arguments.new))
    for heading, entries in report.items():
        if entries:
            print(f"## {heading}\n")
        for path, lines in entries.items():
            print(path, *lines, sep="\n    ", end="\n\n")
    differing = {path for entries in report.values() for path in entries}
    print(f"{len(differing)} of {count} names differ.")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
