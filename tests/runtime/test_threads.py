"""Pins real threads, in a child process, and asks Linux where each may run."""

import json
import os
import subprocess
import sys

import pytest

from cpu_ops._runtime import machine, threads

CPUS = machine.allowed_cpus()
needs_two_cpus = pytest.mark.skipif(sys.platform != "linux" or len(CPUS) < 2, reason="needs Linux and two CPUs")

CHILD = """
import json, os, sys
from concurrent.futures import ThreadPoolExecutor
import torch
from cpu_ops._runtime import threads

def affinity(thread=0):
    return sorted(os.sched_getaffinity(int(thread)))

count, cpus, explicit = json.loads(sys.argv[1])
torch.set_num_threads(count)
others = set(os.listdir("/proc/self/task"))
try:
    threads.bind(cpus, explicit=explicit)
    error = None
except ValueError as refusal:
    error = str(refusal)
pool_cpus = threads.pool_cpus()
pool = sorted(affinity(thread) for thread in set(os.listdir("/proc/self/task")) - others)
later = ThreadPoolExecutor().submit(affinity).result()
print(json.dumps({"caller": affinity(), "pool": pool, "later": later, "pool_cpus": pool_cpus, "error": error}))
"""


def after_binding(count, cpus, explicit=False, **env):
    """The CPUs of the calling thread, of the pool's other threads, and of a thread that is started later."""
    command = [sys.executable, "-c", CHILD, json.dumps([count, cpus, explicit])]
    return json.loads(subprocess.check_output(command, env=os.environ | env))


def test_threads_follow_the_quota_unless_the_user_has_spoken(monkeypatch):
    monkeypatch.setattr(machine, "cpu_quota", lambda: 3)
    monkeypatch.setenv("OMP_NUM_THREADS", "")
    assert [threads.count(list(range(cpus))) for cpus in (2, 64)] == [2, 3]
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert threads.count(list(range(64))) == 5


def test_threads_are_grouped_by_node_if_the_nodes_have_equal_shares(monkeypatch):
    monkeypatch.setattr(machine, "numa_node", lambda cpu: cpu % 2)
    assert threads.by_numa_node([0, 1, 2, 3]) == ([0, 2, 1, 3], 2)
    assert threads.by_numa_node([0, 1, 2]) == ([0, 1, 2], 1)
    assert threads.by_numa_node([3, 1]) == ([3, 1], 1)


def test_threads_that_share_an_l3_cache_are_neighbours(monkeypatch):
    monkeypatch.setattr(machine, "l3_cache", lambda cpu: cpu % 3)
    assert threads.by_l3_cache([0, 1, 2, 3, 4, 5]) == ([0, 3, 1, 4, 2, 5], 2)
    assert threads.by_l3_cache([0, 1, 2, 3]) == ([0, 1, 2, 3], 4)


@needs_two_cpus
@pytest.mark.native
class TestBinding:
    def test_the_pool_is_pinned_and_later_threads_are_not(self):
        placed = after_binding(2, [CPUS[1], CPUS[0]])
        assert (placed["pool"], placed["caller"], placed["later"]) == ([[CPUS[0]]], CPUS, CPUS)

    def test_nothing_is_pinned_unless_the_threads_fill_the_cpus(self):
        placed = after_binding(3, CPUS[:2])
        assert (placed["pool"], placed["caller"]) == ([CPUS, CPUS], CPUS)

    def test_more_threads_than_an_explicit_list_stay_inside_it(self):
        placed = after_binding(2, [CPUS[1]], explicit=True)
        assert (placed["pool"], placed["caller"]) == ([[CPUS[1]]], [CPUS[1]])

    def test_fewer_threads_than_an_explicit_list_stay_inside_it(self):
        placed = after_binding(2, [CPUS[1]] * 3, explicit=True)  # The repeat lets two CPUs stand for a larger machine.
        assert (placed["pool"], placed["caller"]) == ([[CPUS[1]]], [CPUS[1]])

    def test_a_cpu_that_does_not_exist_is_refused(self):
        placed = after_binding(1, [CPUS[0], 100000], explicit=True)
        assert f"cannot bind its threads to CPUs [{CPUS[0]}, 100000]" in placed["error"]
        assert placed["caller"] == CPUS

    def test_the_users_own_placement_is_kept_and_counted(self):
        placed = after_binding(2, [CPUS[1], CPUS[0]], GOMP_CPU_AFFINITY=f"{CPUS[0]} {CPUS[1]}")
        assert (placed["pool"], placed["caller"]) == ([[CPUS[1]]], [CPUS[0]])
        assert set(placed["pool_cpus"]) >= set(CPUS[:2])
