"""The folders that vLLM writes to as it starts: that of its sockets, and its cache."""

import os
import tempfile
from multiprocessing.util import get_temp_dir  # A private folder, which is removed when its process ends.
from pathlib import Path

from vllm import envs

from cpu_ops._vllm_plugin import logger


def update_environment() -> None:
    if "VLLM_RPC_BASE_PATH" not in os.environ:  # vLLM never removes its sockets.
        os.environ["VLLM_RPC_BASE_PATH"] = get_temp_dir()
    cache = Path(envs.VLLM_CACHE_ROOT).absolute()
    if not os.access(next(x for x in (cache, *cache.parents) if os.access(x, os.F_OK)), os.W_OK):
        os.environ["VLLM_CACHE_ROOT"] = _writable_view_of(cache)
        logger.info("%s is read-only, so what this start adds to that cache is not kept", cache)


def _writable_view_of(cache: Path) -> str:
    """Inductor takes a lock file even to load a kernel. This has the cache's folders, with links to its files."""
    view = tempfile.mkdtemp(dir=get_temp_dir())
    for folder, _, names in os.walk(cache):
        twin = Path(view, Path(folder).relative_to(cache))
        twin.mkdir(exist_ok=True)
        for name in names:
            if not name.endswith(".lock"):
                (twin / name).symlink_to(Path(folder, name))
    return view
