"""Finds the two things that Inductor's generated Python does without the dispatcher: allocating, and its C++ kernels.

Both are globals of the generated module, so they can be replaced while a step is recorded.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_ALLOCATE = "empty_strided_cpu"

# The replacements are global, so one thread records at a time.
_lock = threading.Lock()


@dataclass(frozen=True)
class Kernel:
    """A generated C function, whose arguments are pointers and sizes."""

    address: int
    # Whether its threads each sum a part of one reduction. On one thread it would add in another order.
    splits_a_sum: bool


@functools.cache
def _kernel_in(library: str) -> Kernel:
    address = ctypes.cast(ctypes.CDLL(library).kernel, ctypes.c_void_p).value or 0
    # Only such a kernel calls this function, to size its array of partial sums.
    return Kernel(address, b"omp_get_max_threads" in Path(library).read_bytes())


def _library_of(value: Any) -> str | None:
    """A kernel is the function `kernel` of an extension module, which also exports the C function by that name."""
    is_kernel = isinstance(value, type(len)) and value.__name__ == "kernel"
    return getattr(value.__self__, "__file__", None) if is_kernel else None


@contextlib.contextmanager
def intercepted(allocate: Callable[..., Any], on_kernel: Callable[[Kernel, tuple[Any, ...]], None]) -> Iterator[None]:
    """Makes all generated code get its buffers from `allocate`, and report each call of a kernel once it is done.

    Other threads may run the same code meanwhile, and do neither.
    """
    from torch._inductor.codecache import PyCodeCache

    thread = threading.get_ident()

    def allocating(usual: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: (allocate if threading.get_ident() == thread else usual)(*arguments)

    def reporting(function: Callable[..., None], library: str) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            function(*arguments)
            if threading.get_ident() == thread:
                on_kernel(_kernel_in(library), arguments)

        return call

    with _lock, contextlib.ExitStack() as undo:
        modules = list(PyCodeCache.modules)
        for names in {id(module): vars(module) for module in modules if _ALLOCATE in vars(module)}.values():
            ours = {name: reporting(x, library) for name, x in names.items() if (library := _library_of(x))}
            ours[_ALLOCATE] = allocating(names[_ALLOCATE])
            undo.callback(names.update, {name: names[name] for name in ours})
            names.update(ours)
        yield
