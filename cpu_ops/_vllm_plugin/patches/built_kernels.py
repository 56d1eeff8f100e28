"""Lets a saved graph load its C++ kernels where there is no compiler.

Inductor finds a built kernel by a hash of the compiler's command and version, and precompiles a header before it even
looks. This keeps a copy under a hash of the source alone. The cache is that of one graph, whose key has the CPU's
features.
Way out: a saved graph holds its built kernels.
"""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _keeping_copies(stock: Callable[..., Any]) -> Callable[..., Any]:
    def load_async(cls: Any, /, code: str, *args: Any, submit_fn: Any = None, **options: Any) -> Callable[[], Any]:
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        key = hashlib.sha256(repr((torch.__version__, code, args, options)).encode()).hexdigest()[:32]
        copy = Path(cache_dir(), "cpu_ops", f"{key}.so")
        if copy.exists():
            return lambda: cls._load_library(str(copy), key)
        build = stock.__func__(cls, code, *args, submit_fn=submit_fn, **options)  # type: ignore[attr-defined]

        def build_and_copy() -> Any:
            module = build()
            copy.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
                Path(shutil.copy(module.__file__, scratch)).rename(copy)
            return module

        return build_and_copy

    return classmethod(load_async)  # type: ignore[return-value]


PATCH = Patch({"torch._inductor.codecache:CppPythonBindingsCodeCache.load_async": _keeping_copies})
