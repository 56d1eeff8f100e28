"""Each patch still fits the installed vLLM, and the mechanism leaves no trace of a scoped one."""

import inspect
import pkgutil
import string
from importlib.metadata import version
from pathlib import Path

import pytest

import cpu_ops
from cpu_ops._vllm_plugin import patches
from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target
from tests.vllm_plugin.process import in_process

NAMES = [*patches.IN_EVERY_PROCESS, *patches.IN_EVERY_WORKER, *patches.FOR_MODEL_TYPE.values(), *patches.SCOPED]
MISSING = "no such name"


def test_every_patch_is_listed_once():
    assert sorted([*NAMES, "mechanism"]) == sorted(module.name for module in pkgutil.iter_modules(patches.__path__))


def read_signatures():
    """Gives each patch's targets as (path, the parameters that it expects, those that vLLM has)."""

    def parameters(target):
        if target.only_in and not version("vllm").startswith(target.only_in):
            return target.parameters
        if (stock := getattr(*target.locate(), MISSING)) is MISSING:
            return MISSING
        return ", ".join(inspect.signature(stock).parameters) if callable(stock) else None

    targets = {name: patches.load(name).targets for name in NAMES}
    return {
        "targets": {name: [(x.path, x.parameters, parameters(x)) for x in targets[name]] for name in NAMES},
        "explained": [name for name in NAMES if patches.load(name).reason and patches.load(name).way_out],
    }


@pytest.fixture(scope="module")
def installed():
    return in_process(read_signatures)


@pytest.mark.parametrize("name", NAMES)
def test_vllm_still_has_the_patched_names_with_their_parameters(name, installed):
    assert name in installed.explained
    assert installed.targets[name]
    for path, expected, found in installed.targets[name]:
        assert found == expected, path


def test_the_product_does_not_use_mock():
    sources = list(Path(cpu_ops.__file__).parent.rglob("*.py"))
    assert sources
    assert [path.name for path in sources if "unittest" in path.read_text()] == []


def shouting(path):
    return Patch("", "", [Target(path, None, lambda stock, suffix="": stock.upper() + suffix)])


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
    patch = Patch("", "", [Target("string:word", None, lambda stock: stock + "!")])
    patch.apply()
    patch.apply()
    assert string.word == "a!"


def test_a_name_that_has_gone_is_an_error():
    with pytest.raises(AttributeError, match="no_such_name"):
        shouting("string:no_such_name").apply()


def test_an_optional_name_that_has_gone_is_skipped():
    with Patch("", "", [Target("string:no_such_name", None, str, only_in="0.35")]).applied():
        assert not hasattr(string, "no_such_name")
