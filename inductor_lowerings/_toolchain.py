"""Works round two faults that keep Inductor's own C++ from compiling or loading, on ARM and on Power."""

import contextlib
import ctypes
import os
import platform

import torch

from inductor_lowerings._fx import internals


def prepare() -> None:
    """Both changes last for the whole process, since Inductor's other graphs would fail in the same way."""
    _make_sleef_visible()
    # GCC 12 crashes on SVE intrinsics that come from a precompiled header, as on Graviton 3.
    if platform.machine() == "aarch64" and torch.cpu.get_capabilities().get("sve"):
        internals.default_to_no_precompiled_headers()


def _make_sleef_visible() -> None:
    """Makes the symbols of the shared SLEEF, the library of vectorised exp and log, global if torch has loaded one.

    Inductor expects SLEEF inside libtorch_cpu, as in torch's wheels, and does not link to it. A distribution's torch
    keeps it apart, so the compiled code fails to load, with "undefined symbol: Sleef_expf4_u10". On Power such a torch
    is the usual one.
    """
    with contextlib.suppress(OSError):
        ctypes.CDLL("libsleef.so.3", os.RTLD_NOLOAD | os.RTLD_GLOBAL)
