"""Replaces names in vLLM, for good or for the length of a `with` block."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

# Takes vLLM's own value, named `stock` in the patches, and then the arguments of `apply`. Returns our value.
Replace = Callable[..., Any]


def with_value(value: Any) -> Replace:
    return lambda stock, *arguments: value


def returning(result: Any) -> Replace:
    """Replaces a function by one that does nothing but return `result`."""
    return with_value(lambda *args, **kwargs: result)


class Patch:
    """Replacements that serve one purpose. Each is of a "module:name" or a "module:Class.name"."""

    def __init__(self, targets: dict[str, Replace]) -> None:
        self.targets = targets
        self._is_permanent = False

    def apply(self, *arguments: Any) -> None:
        """Applies the patch for good. A second engine in the same process does not apply it again."""
        if not self._is_permanent:
            for path, replace in self.targets.items():
                _install(path, replace, arguments)
            self._is_permanent = True

    @contextlib.contextmanager
    def applied(self, *arguments: Any) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for path, replace in self.targets.items():
                undo.callback(_install(path, replace, arguments))
            yield


def _install(path: str, replace: Replace, arguments: tuple[Any, ...]) -> Callable[[], None]:
    """Returns a function that undoes the replacement. Raises AttributeError if vLLM no longer has the name."""
    module, attributes = path.split(":")
    *owners, name = attributes.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    before = dict(vars(owner))
    setattr(owner, name, replace(getattr(owner, name), *arguments))
    # A name that came from a base class or from `__getattr__` must go on doing so.
    return lambda: setattr(owner, name, before[name]) if name in before else delattr(owner, name)
