import pytest

from cpu_ops._runtime import machine as _machine
from cpu_ops._runtime import threads as _threads


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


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
    ],
)
def test_the_tightest_cpu_quota_counts(tmp_path, files, quota):
    assert _machine.cpu_quota(tree(tmp_path, files)) == quota


def test_each_core_gets_one_thread_of_those_allowed(tmp_path):
    siblings = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
    }
    assert _machine.cores([1, 2, 4, 5, 6], tree(tmp_path, siblings)) == [1, 2, 4]
    assert _machine.cores([1, 5], tmp_path / "no-sysfs") == [1, 5]


def test_threads_follow_the_quota_unless_the_user_has_spoken(monkeypatch):
    monkeypatch.setattr(_machine, "cpu_quota", lambda: 3)
    monkeypatch.setenv("OMP_NUM_THREADS", "")
    assert [_threads.count(list(range(cpus))) for cpus in (2, 64)] == [2, 3]
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert _threads.count(list(range(64))) == 5
