"""Deletes the compiled kernels in a model's cache that are not whole, so that Inductor builds them again.

A full disk or a crash can leave one cut short. Loading that ends the process with SIGBUS, at every start.
Way out: Inductor builds a library under another name, and renames it once it is on the disk.
"""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch

# Of a 64-bit ELF header: its magic, and the offset, the size and the number of the section headers, which come last.
_ELF_HEADER = struct.Struct("=4s36xQ10xHH")


def _is_whole(library: Path) -> bool:
    with library.open("rb") as file:
        magic, offset, size, count = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size))
        file.seek(min(offset, library.stat().st_size))
        sections = file.read(size * count)
    return magic == b"\x7fELF" and len(sections) == size * count and any(sections)


def _after_repairing(stock: Callable[..., Any]) -> Callable[..., Any]:
    def load(*args: Any) -> Any:
        from filelock import FileLock
        from torch._inductor.codecache import get_lock_dir

        for library in Path(get_lock_dir()).parent.glob("*/*.so") if os.uname().sysname == "Linux" else ():
            if not _is_whole(library):
                with FileLock(Path(get_lock_dir(), f"{library.name.split('.')[0]}.lock")):  # It may be in the making.
                    if library.exists() and not _is_whole(library):
                        library.unlink()
        return stock(*args)

    return load


PATCH = Patch({"vllm.compilation.decorators:_try_load_aot_compiled_fn": _after_repairing})
