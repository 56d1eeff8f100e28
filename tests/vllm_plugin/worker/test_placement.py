"""vLLM's settings for threads, on a made-up machine with four CPUs on each of two NUMA nodes."""

import os
from types import SimpleNamespace

import pytest

from tests.vllm_plugin.process import in_process

ALL = list(range(8))
BIND, RESERVED, NODES = "VLLM_CPU_OMP_THREADS_BIND", "VLLM_CPU_NUM_OF_RESERVED_CPU", "CPU_VISIBLE_MEMORY_NODES"

# The settings, and either (threads, CPUs, whether the threads must stay inside them) or the words of the refusal.
CASES = {
    "default": ({}, (8, ALL, False)),
    "reserved": ({RESERVED: "1"}, (7, ALL[:7], False)),
    "all reserved": ({RESERVED: "8"}, "VLLM_CPU_NUM_OF_RESERVED_CPU is 8, but cpu-ops has 8 cores"),
    "one node": ({NODES: "1"}, (4, ALL[4:], True)),
    "one node, reserved": ({NODES: "1", RESERVED: "2"}, (2, [4, 5], True)),
    "no such node": ({NODES: "5"}, "may use no CPU"),
    "list": ({BIND: "2-3"}, (2, [2, 3], True)),
    "list, fewer threads": ({BIND: "2-3", "OMP_NUM_THREADS": "1"}, (1, [2, 3], True)),
    "empty list": ({BIND: ""}, "takes auto, nobind or CPU numbers"),
    "nobind": ({BIND: "nobind", RESERVED: "1"}, (7, [], False)),
    "OpenMP places them": ({"OMP_PLACES": "cores", RESERVED: "1"}, (None, [], False)),
}


def place_each():
    from vllm.utils import cpu_resource_utils

    from cpu_ops._runtime import machine
    from cpu_ops._vllm_plugin.worker import placement

    cpus = [cpu_resource_utils.LogicalCPUInfo(cpu, cpu, cpu // 4) for cpu in ALL]
    cpu_resource_utils._get_cpu_list = cpu_resource_utils.get_allowed_cpu_list = lambda: cpus
    cpu_resource_utils.get_memory_affinity = lambda: [0, 1]
    machine.allowed_cpus, machine.cores, machine.cpu_quota = lambda: ALL, list, lambda: None
    parallel, outcomes = SimpleNamespace(distributed_executor_backend="uni", assigned_physical_gpu_ids=None), {}
    os.environ.pop("OMP_NUM_THREADS", None)
    for name, (env, _) in CASES.items():
        with pytest.MonkeyPatch.context() as patch:
            for variable, value in env.items():
                patch.setenv(variable, value)
            try:
                chosen = placement.choose(parallel)
                outcomes[name] = chosen.threads, chosen.cpus, chosen.explicit
            except ValueError as error:
                outcomes[name] = str(error)
    return {"outcomes": outcomes, "nodes": [placement.memory_nodes(cpus, None) for cpus in (ALL, [5])]}


@pytest.fixture(scope="module")
def placed():
    return in_process(place_each)


@pytest.mark.parametrize("name", CASES)
def test_a_setting_is_obeyed_or_refused(name, placed):
    expected, outcome = CASES[name][1], placed.outcomes[name]
    assert expected in outcome if isinstance(expected, str) else outcome == expected


def test_a_setting_that_openmp_overrides_gets_a_warning(placed):
    assert placed.log.count(f"{RESERVED} does not place the threads") == 1


def test_memory_comes_from_the_nodes_of_the_threads(placed):
    assert placed.nodes == [[0, 1], [1]]
