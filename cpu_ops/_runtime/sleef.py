"""Lets Inductor's code find SLEEF, the library behind its vectorised exp, log and tanh."""

import contextlib
import ctypes
import os


def make_visible() -> None:
    """Makes the symbols of the shared SLEEF global, if torch has loaded one.

    Inductor expects SLEEF inside libtorch_cpu, as in torch's wheels, and does not link to it. A distribution's torch
    keeps it apart, so the compiled code fails to load, with "undefined symbol: Sleef_expf4_u10". On Power such a torch
    is the usual one.
    """
    with contextlib.suppress(OSError):
        ctypes.CDLL("libsleef.so.3", os.RTLD_NOLOAD | os.RTLD_GLOBAL)
