"""The memory that a worker can take, on machines that are described by their files."""

import psutil
import pytest

from cpu_ops._vllm_plugin.worker import memory

MIB, GIB = 1 << 20, 1 << 30


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture
def root(tmp_path):
    """Two NUMA nodes, with 64 and 32 GiB available, of which a half is free and the rest can be reclaimed."""
    for node, gib in enumerate((64, 32)):
        parts = {"MemTotal": 2, "MemFree": 1 / 2, "Active(file)": 1 / 4, "Inactive(file)": 1 / 8, "SReclaimable": 1 / 8}
        lines = [f"Node {node} {name}:   {int(part * gib * MIB)} kB" for name, part in parts.items()]
        write(tmp_path, {f"sys/devices/system/node/node{node}/meminfo": "\n".join(lines)})
    return tmp_path


def test_a_worker_has_the_memory_of_every_node_that_it_spans(root):
    assert memory.available([0, 1], root) == 96 * GIB
    assert memory.default_kv_cache_bytes([0, 1], host_nodes=2, host_ranks=1, root=root) == 48 * GIB


def test_a_rank_shares_its_own_node_with_the_ranks_on_it(root):
    sizes = [memory.default_kv_cache_bytes([0], 2, ranks, root) for ranks in (1, 2, 4)]
    assert sizes == [32 * GIB, 32 * GIB, 16 * GIB]


V2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/memory.max": 8 * GIB,
    "sys/fs/cgroup/pod/memory.current": 8 * GIB - 102 * MIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon 1\nfile 2\nactive_file {GIB}\ninactive_file {5 * GIB - 102 * MIB}",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/memory.current": GIB,
}
V1 = {
    "proc/self/cgroup": "4:memory:/pod/app",
    "sys/fs/cgroup/memory/pod/memory.limit_in_bytes": 8 * GIB,
    "sys/fs/cgroup/memory/pod/memory.usage_in_bytes": 8 * GIB,
    "sys/fs/cgroup/memory/pod/memory.stat": f"active_file 1\ntotal_active_file {GIB}\ntotal_inactive_file {5 * GIB}",
    "sys/fs/cgroup/memory/pod/app/memory.limit_in_bytes": (1 << 63) - 4096,
    "sys/fs/cgroup/memory/pod/app/memory.usage_in_bytes": GIB,
}


@pytest.mark.parametrize("files", [V2, V1], ids=["v2", "v1"])
def test_a_nested_cgroup_limits_all_ranks_together_and_its_page_cache_is_available(files, root):
    write(root, files)
    assert memory.available([0], root) == 6 * GIB
    assert [memory.default_kv_cache_bytes([0], 2, ranks, root) for ranks in (1, 2)] == [3 * GIB, 3 * GIB // 2]


def test_the_tightest_limit_holds(root):
    write(root, V2 | {"sys/fs/cgroup/pod/app/memory.high": 3 * GIB})
    assert memory.available([0], root) == 2 * GIB


def test_a_machine_with_no_such_files_has_what_the_system_reports(tmp_path):
    assert 0 < memory.available([0], tmp_path) <= psutil.virtual_memory().total
