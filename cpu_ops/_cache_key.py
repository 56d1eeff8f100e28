"""The cache key of compiled graphs. Inductor's own key does not cover lowerings, the ISA or our settings."""

import functools
import hashlib
from pathlib import Path

from cpu_ops import _providers
from cpu_ops._runtime import settings
from cpu_ops._runtime.library import FLOAT_DTYPES, active_isa, ops


@functools.cache
def _python_digest() -> str:
    root = Path(__file__).parents[1]
    sources = (path for package in ("cpu_ops", "inductor_lowerings") for path in sorted((root / package).rglob("*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def cache_key() -> str:
    """Changes whenever anything of ours changes that a compiled graph depends on."""
    providers = (_providers.for_packing(dtype) for dtype in FLOAT_DTYPES)
    packing = (str(settings.zentorch_prepacks()), settings.compress())
    return "-".join((_python_digest(), ops._release(), active_isa(), *providers, *packing))
