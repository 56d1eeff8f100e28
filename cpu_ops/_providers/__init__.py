"""Whose kernels run. A provider's module is imported only once it is chosen, and then registers its ops.

Every provider's linear op has the schema of `cpu_ops::_linear`, so the compiler treats them all alike.
"""

import functools
import importlib
import importlib.util
import warnings
from typing import Any

import torch

from cpu_ops._runtime import machine as _machine
from cpu_ops._runtime import settings as _settings
from cpu_ops._runtime.library import available_isas, constant_in_graphs

LINEAR_OPS = {"native": "_linear", "zentorch": "_zentorch_linear", "triton": "_triton_linear"}


def module(provider: str) -> Any:
    return importlib.import_module(f"{__name__}.{provider}")


@constant_in_graphs
def triton_is_active() -> bool:
    if _settings.provider() != "triton":
        return False
    module("triton")
    return True


@constant_in_graphs
def for_packing(dtype: torch.dtype) -> str:
    """The provider that packed weights of this dtype go to."""
    if triton_is_active():
        return "triton"
    return "zentorch" if dtype in _zentorch_dtypes(_settings.provider(), _settings.zentorch_prepacks()) else "native"


def active() -> str:
    """The provider that runs linear layers of any dtype, if there is one besides ours."""
    return for_packing(torch.float32)


def zentorch_can_take(dtype: torch.dtype) -> bool:
    """Whichever provider is chosen."""
    return _zentorch_is_there() and dtype in _zentorch_dtypes("zentorch", _settings.zentorch_prepacks())


def _zentorch_is_there() -> bool:
    return importlib.util.find_spec("zentorch") is not None and "avx2" in available_isas()


@functools.cache
def _zentorch_dtypes(setting: str, prepacks: bool) -> tuple[torch.dtype, ...]:
    forced = setting == "zentorch"
    if not forced and not (setting == "auto" and _machine.is_zen_with_avx512()):
        return ()
    if not _zentorch_is_there():
        if forced:
            raise ValueError(
                "CPU_OPS_PROVIDER is 'zentorch', which needs an x86 CPU with AVX2 and the `zen` extra of cpu-ops; "
                "install that, or use one of: auto, native"
            )
        return ()
    try:
        return module("zentorch").start(prepacks)
    except Exception as error:  # A broken install may raise anything.
        warnings.warn(f"cpu-ops uses its own kernels, since zentorch does not work: {error!r}", stacklevel=2)
        return ()
