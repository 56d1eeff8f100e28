"""The mechanism leaves no trace of a scoped patch, and nothing outside patches/ changes vLLM."""

import ast
import string
import subprocess
import sys

import pytest

from cpu_ops._vllm_plugin.patches.mechanism import Patch
from tests.upstream import uses


@pytest.mark.parametrize("name", uses.patch_modules())
def test_a_patch_gives_its_way_out(name):
    assert "\nWay out: " in uses.patch_modules()[name].__doc__


def test_importing_the_patches_does_not_import_vllm():
    script = "import sys; from tests.upstream import uses; uses.patch_modules(); sys.exit('vllm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def changes_to_vllm(tree):
    """The statements that assign to or delete from something imported from vLLM, or that change an object's class."""
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm"))
    imported = {x.asname or x.name for node in imports for x in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = ast.unparse(node)
            if target.replace("[", ".").split(".")[0] in imported or target.endswith(".__class__"):
                yield target
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr", "Patch"):
            yield ast.unparse(node)


def test_only_patches_change_vllm():
    rooms = [module for module in uses.PLUGIN.modules if ".patches" not in module]
    assert len(rooms) > 40
    assert [change for module in rooms for change in changes_to_vllm(uses.PLUGIN.find(module).node)] == []
    example = "from vllm import envs as e\ne.X = 1\ndel e.table['y']\nx.__class__ = z\nsetattr(a, b, c)\nown.x = 1"
    assert len(list(changes_to_vllm(ast.parse(example)))) == 4


def shouting(path):
    return Patch({path: lambda stock, suffix="": stock.upper() + suffix})


def test_a_scoped_patch_is_undone_after_an_error():
    def fail_inside():
        with shouting("string:hexdigits").applied("!"):
            raise RuntimeError(string.hexdigits)

    with pytest.raises(RuntimeError, match="ABCDEFABCDEF!"):
        fail_inside()
    assert string.hexdigits.endswith("abcdefABCDEF")


def test_an_inherited_name_is_inherited_again_afterwards(monkeypatch):
    child = type("Child", (type("Parent", (), {"word": "a"}),), {})
    monkeypatch.setattr(string, "child", child, raising=False)
    with shouting("string:child.word").applied():
        assert child.word == "A"
    assert "word" not in vars(child)


def test_a_permanent_patch_is_applied_once(monkeypatch):
    monkeypatch.setattr(string, "word", "a", raising=False)
    patch = Patch({"string:word": lambda stock: stock + "!"})
    patch.apply()
    patch.apply()
    assert string.word == "a!"


def test_a_name_that_has_gone_is_an_error():
    with pytest.raises(AttributeError, match="no_such_name"):
        shouting("string:no_such_name").apply()
