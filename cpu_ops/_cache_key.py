"""Names all of ours that can change a compiled graph. Inductor's own key leaves out lowerings."""

import functools
import hashlib
from pathlib import Path

from cpu_ops import _providers
from cpu_ops._runtime import settings as _settings
from cpu_ops._runtime.library import FLOAT_DTYPES, active_isa, ops


@functools.cache
def _python_digest() -> str:
    root = Path(__file__).parents[1]
    sources = (path for package in ("cpu_ops", "inductor_lowerings") for path in sorted((root / package).rglob("*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def cache_key() -> str:
    providers = (_providers.for_packing(dtype) for dtype in FLOAT_DTYPES)
    settings = (str(_settings.zentorch_prepacks()), _settings.compress())
    return "-".join((_python_digest(), ops._release(), active_isa(), *providers, *settings))
