"""The rules for what may include what in csrc/."""

import re

import pytest

from tests.isas.targets import ROOT

CSRC = ROOT / "csrc"
INCLUDES = {
    str(path.relative_to(CSRC)): re.findall(r'#include "(\w+/.+)"', path.read_text())
    for path in CSRC.rglob("*")
    if path.suffix in (".h", ".cpp")
}
FORMATS = re.search(r"set\(formats (.+)\)", (CSRC / "CMakeLists.txt").read_text())[1].split()


def test_folders_depend_on_each_other_in_one_direction():
    edges = {(path.split("/")[0], header.split("/")[0]) for path, headers in INCLUDES.items() for header in headers}
    assert {(user, used) for user, used in edges if user != used} == {
        ("torch", "core"),
        ("torch", "contract"),
        ("core", "contract"),
        ("isa", "contract"),
        ("isa", "kernels"),
        ("kernels", "contract"),
    }


@pytest.mark.parametrize("name", FORMATS)
def test_no_shared_code_knows_a_format(name):
    """Its headers are for formats' own files, the ops that make such a weight, and ISAs that specialise its kernels."""
    own_header = re.compile(rf"(contract/formats|kernels/formats|core/weights)/{name}[./_]")
    any_format = re.compile(rf"(contract/formats|kernels/formats|core/weights)/({'|'.join(FORMATS)})[./_]")
    users = {path for path, headers in INCLUDES.items() if any(own_header.match(header) for header in headers)}
    assert f"core/weights/{name}.cpp" in users
    others = {path for path in users if not any_format.match(path) and not path.startswith(("torch/ops/pack_", "isa/"))}
    assert others == ({"torch/ops/linear_call.cpp"} if name == "plain" else set())
