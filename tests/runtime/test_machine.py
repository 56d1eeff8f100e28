"""Reads the /proc and /sys of machines that are not at hand, from files laid out as Linux lays them out."""

import pytest

from cpu_ops._runtime import machine


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def v1_quota(folder, cpus):
    quota = "-1" if cpus is None else str(cpus * 100000)
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


def each_cpu(count, name, text):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": text(cpu) for cpu in range(count)}


V1_NESTED = {"proc/self/cgroup": "5:cpuset:/x\n4:cpu,cpuacct:/a/b\n1:name=systemd:/y\n0::/y"}
V1_MOUNT = "35 25 0:30 {} /sys/fs/cgroup/cpu,cpuacct ro,nosuid master:9 - cgroup cgroup rw,cpu,cpuacct"


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, None),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, None),
        ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "300000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "800000 100000",
            },
            3,
        ),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, None),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 4),
        (V1_NESTED | v1_quota("sys/fs/cgroup/cpu", None) | v1_quota("sys/fs/cgroup/cpu/a/b", 4), 4),
        (V1_NESTED | v1_quota("sys/fs/cgroup/cpu/a", 2) | v1_quota("sys/fs/cgroup/cpu/a/b", 4), 2),
        (V1_NESTED | v1_quota("sys/fs/cgroup/cpu/x", 2), None),
        # A container that has its own cgroup, or its parent, mounted as the top of the hierarchy.
        (V1_NESTED | {"proc/self/mountinfo": V1_MOUNT.format("/a/b")} | v1_quota("sys/fs/cgroup/cpu,cpuacct", 3), 3),
        (V1_NESTED | {"proc/self/mountinfo": V1_MOUNT.format("/a")} | v1_quota("sys/fs/cgroup/cpu,cpuacct/b", 3), 3),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "proc/self/mountinfo": "30 25 0:26 /a /cgroups rw - cgroup2 cgroup2 rw,nsdelegate",
                "cgroups/b/cpu.max": "500000 100000",
            },
            5,
        ),
    ],
)
def test_the_tightest_cpu_quota_counts(tmp_path, files, quota):
    assert machine.cpu_quota(tree(tmp_path, files)) == quota


def test_each_core_gets_one_thread_of_those_allowed(tmp_path):
    siblings = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
    }
    assert machine.cores([1, 2, 4, 5, 6], tree(tmp_path, siblings)) == [1, 2, 4]
    assert machine.cores([1, 5], tmp_path / "no-sysfs") == [1, 5]


@pytest.mark.parametrize("smt", [2, 4, 8])
def test_a_fused_power_core_counts_as_two(tmp_path, smt):
    def siblings(cpu):
        return range(cpu // 8 * 8, cpu // 8 * 8 + smt)

    files = {"proc/cpuinfo": "processor\t: 0\ncpu\t\t: POWER10 (architected), altivec supported"}
    files |= each_cpu(16, "topology/thread_siblings_list", lambda cpu: f"{siblings(cpu)[0]}-{siblings(cpu)[-1]}")
    files |= each_cpu(16, "cache/index0/shared_cpu_list", lambda cpu: ",".join(map(str, siblings(cpu)[cpu % 2 :: 2])))
    assert machine.cores([*siblings(0), *siblings(8)], tree(tmp_path, files)) == [0, 1, 8, 9]


@pytest.mark.parametrize(("name", "l1_is_shared"), [("cpu : POWER9", True), ("model name : Xeon", False)])
def test_other_cores_count_once(tmp_path, name, l1_is_shared):
    files = {"proc/cpuinfo": name} | each_cpu(4, "topology/thread_siblings_list", lambda cpu: "0-3")
    files |= each_cpu(4, "cache/index0/shared_cpu_list", lambda cpu: "0-3" if l1_is_shared else str(cpu))
    assert machine.cores([0, 1, 2, 3], tree(tmp_path, files)) == [0]


def test_the_caches_of_all_threads_count_when_each_is_pinned(tmp_path):
    files = {f"proc/self/task/{cpu}/status": f"Name:\tpython\nCpus_allowed_list:\t{cpu}" for cpu in (0, 1, 3)}
    files |= each_cpu(6, "cache/index3/size", lambda cpu: "98304K")
    files |= each_cpu(6, "cache/index3/shared_cpu_list", lambda cpu: f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}")
    root = tree(tmp_path, files)
    assert machine.process_cpus(root) == [0, 1, 3]
    assert machine.cache_bytes(3, [0, 1, 3], root) == 2 * 96 << 20
