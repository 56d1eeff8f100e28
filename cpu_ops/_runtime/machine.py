"""What the system says about its CPUs. Whatever it does not say has a harmless default."""

import math
import os
import platform
import re
from pathlib import Path

_ROOT = Path("/")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def cpu_name() -> str:
    match = re.search(r"^(?:model name|cpu)\s*: (.+)$", _read(_ROOT / "proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.machine()


def has_amx() -> bool:
    return "amx_tile" in _read(_ROOT / "proc/cpuinfo")


def is_zen_with_avx512() -> bool:
    info = _read(_ROOT / "proc/cpuinfo")
    return "AuthenticAMD" in info and "avx512f" in info


def last_level_cache() -> int:
    """Bytes in the largest caches of all the CPUs that this process may use; 0 if unknown."""
    caches = {}
    for cpu in allowed_cpus():
        folder = _ROOT / f"sys/devices/system/cpu/cpu{cpu}/cache/index3"
        if match := re.fullmatch(r"(\d+)K", _read(folder / "size")):
            caches[_read(folder / "shared_cpu_list")] = int(match[1]) << 10
    return sum(caches.values())


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def cores(cpus: list[int], root: Path = _ROOT) -> list[int]:
    """One of `cpus` for each core. A second thread on a core adds no FMA pipes, and halves its caches."""
    first: dict[str, int] = {}
    for cpu in cpus:
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        first.setdefault(siblings or str(cpu), cpu)
    return list(first.values())


def cpu_quota(root: Path = _ROOT) -> int | None:
    """The whole CPUs that the process's control groups allow. More threads than that would be throttled."""
    groups = root / "sys/fs/cgroup"
    own = re.search(r"^0::/(.*)$", _read(root / "proc/self/cgroup"), re.MULTILINE)
    path = Path(own[1] if own else "")
    limits = [_read(groups / folder / "cpu.max") for folder in (path, *path.parents)]
    limits.append(f"{_read(groups / 'cpu/cpu.cfs_quota_us')} {_read(groups / 'cpu/cpu.cfs_period_us')}")
    shares = [int(match[1]) / int(match[2]) for limit in limits if (match := re.fullmatch(r"(\d+) (\d+)", limit))]
    return max(1, math.floor(min(shares))) if shares else None
