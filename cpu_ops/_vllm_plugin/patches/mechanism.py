"""Replaces names in vLLM, for good or for the length of a `with` block."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Target:
    """One name that a patch replaces.

    Attributes:
        path: "module:name", or "module:object.name".
        parameters: The names of vLLM's parameters, as in "layer, remove_weight", or None if it is not a function.
            A test compares them with the installed vLLM.
        replace: Takes vLLM's own value (named `stock` in the patches), followed by the arguments of `Patch.applied`,
            and returns our value.
        only_in: The one supported version of vLLM that has the name with those parameters. In the other, the name is
            replaced if it exists.
    """

    path: str
    parameters: str | None
    replace: Callable[..., Any]
    only_in: str | None = None

    def locate(self) -> tuple[Any, str]:
        """Returns the object that holds the name, and the name."""
        module, attributes = self.path.split(":")
        *owners, name = attributes.split(".")
        return functools.reduce(getattr, owners, importlib.import_module(module)), name

    def install(self, *arguments: Any) -> Callable[[], None]:
        """Returns a function that undoes the replacement. Raises AttributeError if vLLM no longer has the name."""
        owner, name = self.locate()
        if self.only_in and not hasattr(owner, name):
            return lambda: None
        stock, is_own = getattr(owner, name), name in vars(owner)
        setattr(owner, name, self.replace(stock, *arguments))
        # A name that came from a class or from `__getattr__` must go on doing so.
        return lambda: setattr(owner, name, stock) if is_own else delattr(owner, name)


@dataclass
class Patch:
    """A set of replacements that serve one purpose.

    Attributes:
        reason: What goes wrong without the patch, and why no hook of vLLM's will do.
        way_out: The change to vLLM that would let us delete the patch.
    """

    reason: str
    way_out: str
    targets: Sequence[Target]
    _is_permanent: bool = field(default=False, init=False)

    def apply(self) -> None:
        """Applies the patch for good. A second engine in the same process does not apply it again."""
        if not self._is_permanent:
            for target in self.targets:
                target.install()
            self._is_permanent = True

    @contextlib.contextmanager
    def applied(self, *arguments: Any) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for target in self.targets:
                undo.callback(target.install(*arguments))
            yield
