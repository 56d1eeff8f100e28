"""Reads the CPU's name, topology and limits from Linux's /proc and /sys.

A missing file, as on macOS, gives a harmless default. `root` lets a test supply the files of another machine.
"""

import math
import os
import platform
import re
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def read(path: Path) -> str:
    """The text of a file, or "" if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def cpu_name(root: Path = _ROOT) -> str:
    match = re.search(r"^(?:model name|cpu)\s*: (.+)$", read(root / "proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.machine()


def has_amx() -> bool:
    return "amx_tile" in read(_ROOT / "proc/cpuinfo")


def is_zen_with_avx512() -> bool:
    info = read(_ROOT / "proc/cpuinfo")
    return "AuthenticAMD" in info and "avx512f" in info


def allowed_cpus() -> list[int]:
    """The CPUs that the calling thread may run on."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def process_cpus(root: Path = _ROOT) -> list[int]:
    """The CPUs that any thread of this process may run on. Unlike `allowed_cpus`, pinning does not shrink it."""
    statuses = "\n".join(read(path) for path in root.glob("proc/self/task/*/status"))
    lists = re.findall(r"^Cpus_allowed_list:\s*(\S+)$", statuses, re.MULTILINE)
    return sorted(_parse_cpu_list(",".join(lists))) or allowed_cpus()


def _parse_cpu_list(text: str) -> set[int]:
    """Parses Linux's notation, such as "0-3,8"."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _cpu_folder(cpu: int, root: Path) -> Path:
    return root / f"sys/devices/system/cpu/cpu{cpu}"


def cache_bytes(level: int, cpus: list[int], root: Path = _ROOT) -> int:
    """The total size of the caches of level 2 or 3 that serve `cpus`, or 0 if Linux lists none."""
    caches = {}
    for cpu in cpus:
        folder = _cpu_folder(cpu, root) / f"cache/index{level}"  # Indices 0 and 1 are both L1.
        if match := re.fullmatch(r"(\d+)K", read(folder / "size")):
            caches[read(folder / "shared_cpu_list")] = int(match[1]) << 10
    return sum(caches.values())


def l3_cache(cpu: int, root: Path = _ROOT) -> int:
    """Names the CPU's L3 cache by the first CPU that it serves."""
    return min(_parse_cpu_list(read(_cpu_folder(cpu, root) / "cache/index3/shared_cpu_list")), default=0)


def numa_node(cpu: int, root: Path = _ROOT) -> int:
    return next((int(link.name.removeprefix("node")) for link in _cpu_folder(cpu, root).glob("node[0-9]*")), 0)


def cores(cpus: list[int], root: Path = _ROOT) -> list[int]:
    """The first of `cpus` on each core. A second thread on a core would add no FMA pipes, and halve its caches.

    A fused POWER core counts as two, since each half has its own pipes and L1 cache. One half runs the even hardware
    threads, and the other the odd ones.
    """
    is_power = cpu_name(root).upper().startswith("POWER")
    first: dict[tuple[int, int], int] = {}
    for cpu in cpus:
        folder = _cpu_folder(cpu, root)
        siblings = _parse_cpu_list(read(folder / "topology/thread_siblings_list")) or {cpu}
        # Below SMT8, only the L1 cache shows that a core is fused. x86 hypervisors misreport who shares that cache.
        shares_l1 = _parse_cpu_list(read(folder / "cache/index0/shared_cpu_list")) or siblings
        is_fused = len(siblings) == 8 or (is_power and shares_l1 < siblings)
        first.setdefault((min(siblings), cpu % 2 if is_fused else 0), cpu)
    return list(first.values())


def cgroup_folders(controller: str, root: Path = _ROOT) -> list[Path]:
    """The folders of this process's cgroup and of its ancestors, any of which may set a limit.

    It covers cgroup v2, and the v1 hierarchy of `controller`, such as "cpu" or "memory".
    """
    # Both files list a v1 hierarchy's controllers by name. Here, the name "" stands for v2.
    own = {"": "/", controller: "/"}
    for names, path in re.findall(r"^\d+:([^:\n]*):(.*)$", read(root / "proc/self/cgroup"), re.MULTILINE):
        own |= dict.fromkeys(names.split(","), path)
    mounts = {"": ("/", "/sys/fs/cgroup"), controller: ("/", f"/sys/fs/cgroup/{controller}")}
    for top, mount_point, version, options in re.findall(
        r"^\d+ \d+ \S+ (\S+) (\S+) .* - cgroup(2?) \S+ (\S+)$", read(root / "proc/self/mountinfo"), re.MULTILINE
    ):
        mounts |= dict.fromkeys([""] if version else options.split(","), (top, mount_point))

    folders = []
    for hierarchy in ("", controller):
        # A container often has only a subtree mounted, while its path still starts at the host's root.
        top, mount_point = mounts[hierarchy]
        path = PurePosixPath(own[hierarchy])
        inside = path.relative_to(top) if path.is_relative_to(top) else PurePosixPath()
        folders += [root / mount_point.lstrip("/") / folder for folder in (inside, *inside.parents)]
    return folders


def cpu_quota(root: Path = _ROOT) -> int | None:
    """How many whole CPUs the tightest cgroup quota allows, if there is one. More threads would be throttled."""
    limits = [
        read(folder / "cpu.max") or f"{read(folder / 'cpu.cfs_quota_us')} {read(folder / 'cpu.cfs_period_us')}"
        for folder in cgroup_folders("cpu", root)
    ]
    # A cgroup with no quota has "max" or "-1" as the first number.
    shares = [int(match[1]) / int(match[2]) for limit in limits if (match := re.fullmatch(r"(\d+) (\d+)", limit))]
    return max(1, math.floor(min(shares))) if shares else None
