"""Finds all that the plugin takes from vLLM. Only a patch and `@follows` have to be declared: the rest is in the code."""

import ast
import importlib
import pkgutil
from pathlib import Path

from cpu_ops._vllm_plugin import patches
from tests.upstream.source import Definition, Source

IMPORTS, EXTENDS, OVERRIDES, CALLS, PATCHES, FOLLOWS = "imports", "extends", "overrides", "calls", "patches", "follows"

_PLUGIN = "cpu_ops._vllm_plugin"
_OURS = Source(Path(patches.__file__).parents[3], _PLUGIN.replace(".", "/"))


def patch_modules():
    """Each patch's module, by its name."""
    names = (module.name for module in pkgutil.iter_modules(patches.__path__) if module.name != "mechanism")
    return {name: importlib.import_module(f"{patches.__name__}.{name}") for name in names}


def of_plugin(*releases):
    """Returns a set of (how it is used, vLLM's "module:name", our module). `releases` tell what a base class has."""
    uses = set()
    for module in _OURS.modules:
        found = [(IMPORTS, path) for path in _OURS.imports(module).values()]
        nodes = list(ast.walk(_OURS.find(module).node))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                found += _of_class(Definition(module, node.name, node), attributes, releases)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "follows":
                found += [(FOLLOWS, ast.literal_eval(argument)) for argument in node.args]
        uses |= {(how, path, module.removeprefix(f"{_PLUGIN}.")) for how, path in found}
    for name, module in patch_modules().items():
        if patch := getattr(module, "PATCH", None):
            uses |= {(PATCHES, target.path, f"patches.{name}") for target in patch.targets}
    return {use for use in uses if use[1].startswith(("vllm.", "vllm:"))}


def _of_class(cls, attributes, releases):
    """`attributes` are the names that follow a dot anywhere in the class's module."""
    own = _OURS.members(cls)
    for base in _foreign_bases(cls):
        yield EXTENDS, base
        inherited = {name for x in releases if (found := x.find(base)) for name in x.members(found)}
        yield from ((OVERRIDES, f"{base}.{name}") for name in inherited & own.keys())
        yield from ((CALLS, f"{base}.{name}") for name in (inherited & attributes) - own.keys())


def _foreign_bases(cls):
    for path in _OURS.bases(cls):
        ours = _OURS.find(path)
        yield from _foreign_bases(ours) if ours else [path]
