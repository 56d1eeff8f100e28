import os
import subprocess
import sys

import pytest

from cpu_ops._cli.timing import roofline
from cpu_ops._runtime import machine

CHILD = """
from cpu_ops._cli.timing import roofline
from cpu_ops._runtime import machine

machine.cache_bytes = lambda level, cpus: (level == 3) * len(cpus) * 96 << 20  # Each CPU has an L3 cache of its own.
roofline.claim_cores()
print(roofline.pool_bytes() >> 20)
"""


@pytest.mark.native
@pytest.mark.skipif(sys.platform != "linux" or len(machine.allowed_cpus()) < 2, reason="needs Linux and two CPUs")
@pytest.mark.parametrize("env", [{}, {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "2"}], ids=["ours", "openmp"])
def test_pinning_does_not_shrink_the_pool(env):
    cpus = ",".join(map(str, machine.allowed_cpus()[:2]))
    command = ["taskset", "--cpu-list", cpus, sys.executable, "-c", CHILD]
    assert int(subprocess.check_output(command, env=os.environ | env)) == 1536


def test_the_pool_overflows_large_l2_caches_when_there_is_no_l3(monkeypatch):
    monkeypatch.setattr(machine, "cache_bytes", lambda level, cpus: {2: 384 << 20, 3: 0}[level])
    assert roofline.pool_bytes() == 8 * 384 << 20
