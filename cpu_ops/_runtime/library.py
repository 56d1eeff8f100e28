"""Loads the C++ library, which registers `torch.ops.cpu_ops`, and chooses its ISA."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from cpu_ops._runtime import settings as _settings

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
    # There, compiled code finds our C functions in the global scope. On Linux this would put torch's libraries into
    # that scope too, and zentorch would bind to a copy of cpuinfo that is never filled in.
    ctypes.CDLL(str(PATH), ctypes.RTLD_GLOBAL)
ops = torch.ops.cpu_ops
if _requested := _settings.isa():
    ops._select_isa(_requested)


def constant_in_graphs(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo and Inductor."""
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
    """Switches the whole process. Packed weights and KV caches do not carry over."""
    before = active_isa()
    ops._select_isa(name)
    try:
        yield
    finally:
        ops._select_isa(before)


FAKES: dict[str, Callable[..., Any]] = {}


def fake(name: str, *, returns_floats: bool = True) -> Callable[[_Function], _Function]:
    """Registers an op's shape function, and a backward that says there is none."""

    def backward(*_: Any) -> NoReturn:
        raise RuntimeError(
            f"cpu_ops.{name} is for inference and has no backward; "
            "call it under torch.no_grad() or torch.inference_mode()"
        )

    def register(function: _Function) -> _Function:
        def checked(*args: Any, **kwargs: Any) -> Any:
            # One meta tensor among real ones lands here too, and must not pass for a result.
            names = (argument.name for argument in getattr(ops, name).default._schema.arguments)
            devices = {key: x.device for key, x in zip(names, args, strict=False) if isinstance(x, torch.Tensor)}
            for key, device in devices.items():
                if device.type != "cpu" and len(set(devices.values())) > 1:
                    raise ValueError(f"cpu_ops.{name}: {key} is on {device}, but must be on the CPU")
            return function(*args, **kwargs)

        FAKES[name] = function
        torch.library.register_fake(f"cpu_ops::{name}", checked)
        if returns_floats:
            torch.library.register_autograd(f"cpu_ops::{name}", backward)
        return function

    return register


_python_ops = torch.library.Library("cpu_ops", "FRAGMENT")


def define(name: str, signature: str, shapes: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Registers a Python function as an op, with `shapes` as its fake."""

    def register(function: _Function) -> _Function:
        _python_ops.define(name + signature)
        _python_ops.impl(name, function, "CompositeExplicitAutograd")
        fake(name, returns_floats=not signature.endswith("()"))(shapes)
        return function

    return register
