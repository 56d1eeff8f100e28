"""Reads the definitions in a wheel or an installed package, without importing or unpacking it."""

import ast
import difflib
import functools
import re
import zipfile
from dataclasses import dataclass

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def statements(body):
    """Yields a block's statements, and those inside its `if` and `try` blocks."""
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from statements([*node.body, *node.orelse])
        else:
            yield node


def definitions(body):
    """The statement that defines each name in a module or a class. Of several, the last is taken."""
    by_name = {}
    for node in statements(body):
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            by_name[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            by_name |= {target.id: node for target in targets if isinstance(target, ast.Name)}
    return by_name


@dataclass(frozen=True)
class Definition:
    module: str
    name: str  # Such as "Class.method", or empty for the module itself.
    node: ast.AST

    @property
    def signature(self):
        """A function's parameters and its result. A class has those of its constructor, or else its fields."""
        node = self.node
        if isinstance(node, ast.ClassDef):
            fields = [ast.unparse(x.target) for x in node.body if isinstance(x, ast.AnnAssign)]
            node = definitions(node.body).get("__init__")
            if node is None:
                return fields
        if not isinstance(node, _FUNCTIONS):
            return []
        # A comma inside brackets belongs to an annotation or a default.
        parameters = re.split(r", (?![^[(]*[])])", ast.unparse(node.args))
        return [*parameters, f"-> {ast.unparse(node.returns)}"] if node.returns else parameters


class Source:
    """One package, in a folder or in a wheel."""

    def __init__(self, location, package="vllm"):
        if location.is_dir():
            files = {x.relative_to(location).as_posix(): x.read_bytes for x in (location / package).rglob("*.py")}
        else:
            wheel = zipfile.ZipFile(location)
            files = {x: functools.partial(wheel.read, x) for x in wheel.namelist() if x.endswith(".py")}
        self._readers = {x.removesuffix(".py").replace("/", "."): read for x, read in files.items()}
        self.modules = [name.removesuffix(".__init__") for name in self._readers]
        self._module, self.imports = functools.cache(self._parse), functools.cache(self._imports)

    def _text(self, module):
        read = self._readers.get(f"{module}.__init__") or self._readers.get(module)
        return read and read().decode()

    def _parse(self, module):
        """Returns a module's tree, and the package from which its relative imports start."""
        text = self._text(module)
        package = module if f"{module}.__init__" in self._readers else module.rpartition(".")[0]
        return None if text is None else ast.parse(text), package

    def lines(self, definition):
        """Its source, without indentation, comments or docstring."""
        node, text = definition.node, self._text(definition.module).splitlines()
        numbers = set(range(node.lineno, node.end_lineno + 1))
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)) and ast.get_docstring(node):
            numbers -= set(range(node.body[0].lineno, node.body[0].end_lineno + 1))
        stripped = (text[number - 1].strip() for number in sorted(numbers))
        return [line for line in stripped if line and not line.startswith("#")]

    def _imports(self, module):
        """Maps each name that a module takes with `from`, anywhere in it, to "module:name"."""
        tree, package = self._module(module)
        paths = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                start = package.rsplit(".", node.level - 1)[:1] if node.level else []
                origin = ".".join(filter(None, [*start, node.module]))
                local = {x.name: x.asname or x.name for x in node.names} | {"*": f"{origin}.*"}
                paths = {local[x.name]: f"{origin}:{x.name}" for x in node.names} | paths
        return paths

    def find(self, path):
        """Follows "module:name" or "module:Class.member" through imports and base classes. None if it is not there."""
        module, _, name = path.partition(":")
        tree, _ = self._module(module)
        if tree is None or not name:
            return tree and Definition(module, "", tree)
        owner, _, member = name.rpartition(".")
        if owner:
            found = self.find(f"{module}:{owner}")
            return found and (self.members(found).get(member) if found.name else self.find(f"{found.module}:{member}"))
        if node := definitions(tree.body).get(name):
            return Definition(module, name, node)
        imports = self.imports(module)
        starred = [origin.replace("*", name) for origin in imports.values() if origin.endswith("*")]
        places = [f"{module}.{name}", *([imports[name]] if name in imports else starred)]
        return next(filter(None, (self.find(place) for place in places if place != path)), None)

    def bases(self, cls):
        """The paths of a class's bases, as its module names them."""
        plain = (x.value if isinstance(x, ast.Subscript) else x for x in getattr(cls.node, "bases", ()))
        imported = self.imports(cls.module)
        return [imported.get(name, f"{cls.module}:{name}") for name in map(ast.unparse, plain)]

    def members(self, cls):
        """A class's own members and those that it inherits within this source, by name."""
        if not isinstance(cls.node, ast.ClassDef):
            return {}
        own = definitions(cls.node.body).items()
        members = {name: Definition(cls.module, f"{cls.name}.{name}", node) for name, node in own}
        for base in filter(None, map(self.find, self.bases(cls))):
            members = self.members(base) | members
        return members

    def likeliest(self, name, old):
        """Where a function or class that has gone may be now: under its own name, or a like one that `old` lacks."""
        candidates = [name] if name in self._index else self._index.keys() - old._index.keys()
        return next((f"{self._index[x]}:{x}" for x in difflib.get_close_matches(name, candidates, 1, 0.75)), None)

    @functools.cached_property
    def _index(self):
        pattern = re.compile(r"\n(?:class|def) (\w+)")
        return {name: module for module in self.modules for name in pattern.findall(self._text(module))}
