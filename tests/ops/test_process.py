"""The ops among other threads, after a fork, and in a process that is short of threads."""

import importlib.metadata
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cpu_ops
from cpu_ops._testing.samples import PagedBatch

pytestmark = pytest.mark.native


def test_python_threads_may_attend_side_by_side():
    batches = [PagedBatch([(1, 3000 + i), (40 * i, 200)], 6, 2, 24 + 8 * i, torch.bfloat16, 16) for i in range(4)]
    expected = [cpu_ops.paged_attention(*batch.arguments()) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: cpu_ops.paged_attention(*batch.arguments()), batches * 20))
    assert all(map(torch.equal, results, expected * 20))


# NumPy compares, since torch's own parallel ops hang in the child of a fork.
PRELUDE = """
import os, signal, torch, cpu_ops
from cpu_ops._testing.samples import PagedBatch
x, weight = torch.randn(64, 512), cpu_ops.pack_weight(torch.randn(512, 512))
batch = PagedBatch([(1, 5000), (100, 100)], 4, 2, 32, torch.float32, 16).arguments()
def results():
    return [y.numpy().tobytes() for y in (cpu_ops.linear(x, weight), cpu_ops.paged_attention(*batch))]
torch.set_num_threads(1)
expected = results()
torch.set_num_threads(4)
"""

FORKS = """
for generation in range(2):
    assert results() == expected
    if os.fork():
        os._exit(os.wait()[1] != 0 or results() != expected)
    signal.alarm(20)
assert results() == expected and len(os.listdir("/proc/self/task")) >= 4
os._exit(0)
"""

# The sizes are such that torch would split each copy, index and conversion among its threads.
PACKS_AFTER_A_FORK = """
import pickle
from cpu_ops._testing.samples import quantized_weight
plain, codes = torch.randn(40000, 64), quantized_weight(40000, 64, bits=4, block=(2, 32), zero_points=True)
codes["zero_points"] = codes["zero_points"].int()
def unpacked():
    weights = cpu_ops.pack_weight(plain), cpu_ops.pack_quantized(**codes)
    return [pickle.loads(pickle.dumps(weight)).unpack(torch.float64).numpy().tobytes() for weight in weights]
before = unpacked()
if os.fork():
    os._exit(os.wait()[1] != 0)
signal.alarm(60)
os._exit(unpacked() != before or torch.get_num_threads() != 4)
"""

INSIDE_A_REGION = """
import ctypes
openmp = ctypes.CDLL(next(line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line))
found = []
body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: found.append(results() == expected))
openmp.GOMP_parallel(body, None, 2, 0)
assert found == [True, True]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("script", "env"),
    [
        (FORKS, {}),
        (PACKS_AFTER_A_FORK, {}),
        (INSIDE_A_REGION, {}),
        ("assert results() == expected", {"OMP_THREAD_LIMIT": "2"}),
    ],
    ids=["after a fork", "packing after a fork", "inside a parallel region", "with fewer threads than asked for"],
)
def test_ops_finish_with_the_same_bits(script, env):
    subprocess.run([sys.executable, "-c", PRELUDE + script], env=os.environ | env, check=True, timeout=120)


@pytest.mark.skipif(sys.platform != "linux", reason="macOS binds each symbol to a library")
def test_importing_puts_no_library_into_the_global_scope():
    """With torch's libraries there, zentorch finds no bfloat16 on a Zen 4."""
    script = "import ctypes, cpu_ops; print(hasattr(ctypes.CDLL(None), 'aoti_torch_new_tensor_handle'))"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"False\n"


MEMORY = """
import ctypes, re, torch, cpu_ops
def size(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
cpu_ops.prepack(torch.nn.Linear(512, 512))
start = size("VmRSS")
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 4096, bias=False) for _ in range(16)))
cpu_ops.prepack(model)
print((size("VmRSS") - start) / 2**25, (size("VmHWM") - start) / 2**25)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_packing_holds_one_layer_twice_at_most():
    steady, peak = map(float, subprocess.check_output([sys.executable, "-c", MEMORY]).split())
    assert 16 <= steady <= 16.5
    assert peak <= 17.5


UNPACKS = """
import re, torch, cpu_ops
from cpu_ops._testing.samples import quantized_weight
def size(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
weight = cpu_ops.pack_quantized(**quantized_weight(8192, 4096, bits=4, block=(1, 128), zero_points=True))
open("/proc/self/clear_refs", "w").write("5")  # Resets the peak.
start, plain = size("VmRSS"), weight.unpack()
print((size("VmHWM") - start) / plain.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_unpacking_a_quantised_weight_holds_only_its_codes_beside_the_result():
    assert 1 <= float(subprocess.check_output([sys.executable, "-c", UNPACKS])) <= 1.8


def test_the_version_is_that_of_the_distribution():
    assert cpu_ops.__version__ == importlib.metadata.version("cpu-ops")
