"""Finds all that the plugin takes from vLLM. Only patches and `@follows` are declared: the rest is in the code."""

import ast
import importlib
import pkgutil
from pathlib import Path

from cpu_ops._vllm_plugin import patches
from tests.upstream.source import Definition, Source

IMPORTS, EXTENDS, OVERRIDES, CALLS, PATCHES, FOLLOWS = "imports", "extends", "overrides", "calls", "patches", "follows"

_PACKAGE = "cpu_ops._vllm_plugin"
PLUGIN = Source(Path(patches.__file__).parents[3], _PACKAGE.replace(".", "/"))


def patch_modules():
    """Each patch's module, by its name."""
    names = (module.name for module in pkgutil.iter_modules(patches.__path__) if module.name != "mechanism")
    return {name: importlib.import_module(f"{patches.__name__}.{name}") for name in names}


def of_plugin(*releases):
    """Returns a set of (how it is used, vLLM's "module:name", our module). `releases` tell what a base class has."""
    uses = set()
    for module in PLUGIN.modules:
        found = [(IMPORTS, path) for path in PLUGIN.imports(module).values()]
        nodes = list(ast.walk(PLUGIN.find(module).node))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                found += _of_class(Definition(module, node.name, node), attributes, releases)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "follows":
                found += [(FOLLOWS, ast.literal_eval(argument)) for argument in node.args]
        uses |= {(how, path, module.removeprefix(f"{_PACKAGE}.")) for how, path in found}
    for name, module in patch_modules().items():
        if patch := getattr(module, "PATCH", None):
            uses |= {(PATCHES, path, f"patches.{name}") for path in patch.targets}
    return {use for use in uses if use[1].startswith(("vllm.", "vllm:"))}


def _of_class(cls, attributes, releases):
    """`attributes` are the names that follow a dot anywhere in the class's module."""
    own = PLUGIN.members(cls)
    for base in _foreign_bases(cls):
        yield EXTENDS, base
        inherited = {name for x in releases if (found := x.find(base)) for name in x.members(found)}
        yield from ((OVERRIDES, f"{base}.{name}") for name in inherited & own.keys())
        yield from ((CALLS, f"{base}.{name}") for name in (inherited & attributes) - own.keys())


def _foreign_bases(cls):
    for path in PLUGIN.bases(cls):
        ours = PLUGIN.find(path)
        yield from _foreign_bases(ours) if ours else [path]
