"""Loads the C++ library, which registers `torch.ops.cpu_ops`, and chooses its ISA."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from cpu_ops._runtime import settings
from cpu_ops._runtime.autograd import autograd_kernel
from cpu_ops._runtime.errors import restore_value_errors

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find() -> Path:
    # An editable install keeps the sources in the checkout and the library in site-packages.
    for folder in [Path(__file__).parents[1], *(Path(entry, "cpu_ops") for entry in sys.path)]:
        if (path := folder / "libcpu_ops.so").exists():
            return path
    raise ImportError("cpu_ops has no libcpu_ops.so; build it with `pip install .` or `make install`")


PATH = _find()
torch.ops.load_library(str(PATH))
if sys.platform == "darwin":
    # On macOS, compiled code looks our C functions up in the global symbol scope. Linux must not do this: it would
    # make torch's libraries global too, and zentorch would then bind to a copy of cpuinfo that is never initialised.
    ctypes.CDLL(str(PATH), ctypes.RTLD_GLOBAL)
ops = torch.ops.cpu_ops


def _names() -> Iterator[str]:
    yield from (x.removeprefix("cpu_ops::") for x in torch._C._dispatch_get_all_op_names() if x.startswith("cpu_ops::"))


restore_value_errors(lambda: ops._gguf_block(""), (getattr(ops, name) for name in _names()))
if _requested := settings.isa():
    ops._select_isa(_requested)


def commit() -> str:
    """The commit that the library was built from, with "-dirty" if that had changes, or "unknown"."""
    return PATH.with_name("COMMIT").read_text().strip()


def constant_in_graphs(function: _Function) -> _Function:
    """Makes Dynamo call the function while tracing, and keep the result as a constant.

    `torch.compiler.assume_constant_result` does the same, but imports Dynamo and Inductor.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_in_graphs
def active_isa() -> str:
    """The name of the instruction set that the kernels run on."""
    return ops._active_isa()


def available_isas() -> list[str]:
    """The instruction sets that this CPU can run, best first."""
    return _available_isas().split(", ")


@constant_in_graphs
def _available_isas() -> str:
    return ops._available_isas()


@contextlib.contextmanager
def use_isa(name: str) -> Iterator[None]:
    """Switches the ISA of the whole process. Weights and KV caches made under one ISA are not valid under another."""
    before = active_isa()
    ops._select_isa(name)
    try:
        yield
    finally:
        ops._select_isa(before)


def schemas() -> dict[str, Any]:
    """The schema of each op that has been defined so far, by its name."""
    return {name: getattr(ops, name).default._schema for name in sorted(_names())}


@functools.cache
def graph_ops() -> dict[Any, Any]:
    """Maps each op that compiled graphs and recordings call to its form that allocates nothing.

    Those are the ops that have a C function (csrc/torch/support/c_call.h). One that returns a tensor has an `_out`
    form, which takes that tensor first. Any other is that form itself.
    """
    library, forms = ctypes.CDLL(str(PATH)), {}
    for name, schema in schemas().items():
        stem = name.lstrip("_")
        is_public_twin = name == stem and hasattr(ops, f"_{stem}")  # `linear` is rewritten to `_linear`.
        if hasattr(library, f"cpu_ops_{stem}") and not is_public_twin:
            forms[getattr(ops, name).default] = getattr(ops, f"_{stem}_out" if schema.returns else name).default
    return forms


_python_ops = torch.library.Library("cpu_ops", "FRAGMENT")

# Each op's fake, by the op's name. A fake gives the shape and dtype of the result while tracing.
FAKES: dict[str, Callable[..., Any]] = {}


def fake(name: str, *, returns_floats: bool = True) -> Callable[[_Function], _Function]:
    """Registers a function as an op's fake. An op that returns floats also gets an error for autograd."""

    def register(function: _Function) -> _Function:
        def checked(*args: Any, **kwargs: Any) -> Any:
            # The dispatcher also comes here for a real call in which one tensor is on the meta device. That must
            # raise, and not return an uninitialised result.
            names = (argument.name for argument in getattr(ops, name).default._schema.arguments)
            devices = {key: x.device for key, x in zip(names, args, strict=False) if isinstance(x, torch.Tensor)}
            for key, device in devices.items():
                if device.type != "cpu" and len(set(devices.values())) > 1:
                    raise ValueError(f"cpu_ops.{name}: {key} is on {device}, but must be on the CPU")
            return function(*args, **kwargs)

        FAKES[name] = function
        torch.library.register_fake(f"cpu_ops::{name}", checked)
        if returns_floats:
            _python_ops.impl(name, autograd_kernel(getattr(ops, name).default), "Autograd", with_keyset=True)
        return function

    return register


def define(name: str, signature: str, shapes: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Registers a Python function as an op, with `shapes` as its fake."""

    def register(function: _Function) -> _Function:
        _python_ops.define(name + signature)
        _python_ops.impl(name, function, "CompositeExplicitAutograd")
        fake(name, returns_floats=not signature.endswith("()"))(shapes)
        return function

    return register
