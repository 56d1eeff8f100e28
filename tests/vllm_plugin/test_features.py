"""vLLM's features, on small random models, against Transformers in float32."""

import platform
import sys

import pytest

from cpu_ops._runtime import machine
from tests.vllm_plugin.engine import (
    assert_logprobs_match,
    generate,
    in_engine,
    run_engine,
    some_prompts,
)
from tests.vllm_plugin.test_models import build


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tensor_parallel_size": 2}),
        ("granite", {"pipeline_parallel_size": 2}),
        ("mixtral", {"tensor_parallel_size": 2}),
        ("mixtral", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=["tensor", "pipeline", "tensor with experts", "expert"],
)
def test_two_ranks(family, options, tmp_path):
    cpus = machine.allowed_cpus()
    model, env = build(family, tie_word_embeddings=True), {"VLLM_CPU_OMP_THREADS_BIND": f"{cpus[0]}|{cpus[-1]}"}
    result = run_engine(model, tmp_path, dtype="float32", env=env, **options)
    assert_logprobs_match(model, result, 2e-4)
    assert result.log.count("cpu-ops: ISA") == 2


def generate_and_give_the_context(llm, prompts):
    return generate(llm, prompts) | {"context": llm.model_config.max_model_len}


def test_a_context_that_no_memory_holds_is_cut_to_the_default_cache(tmp_path):
    """BLOOM has no table of positions, and its cache would take 400 GB."""
    model = build("bloom", hidden_size=768, n_layer=4, initializer_range=0.02)
    model.config.seq_length = 1 << 24
    model.save_pretrained(tmp_path)
    options = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": None}
    result = in_engine(generate_and_give_the_context, tmp_path, some_prompts(), **options)
    assert_logprobs_match(model, result, 2e-4)
    assert 512 < result.context < 1 << 24


# A seccomp filter that refuses x86-64's NUMA calls, as Docker's does, and an affinity mask with only the last CPU.
AS_IN_A_CONTAINER = """
import ctypes, os, struct, sys
rules = [(0x20, 0, 0, 0)]
for call in (237, 238, 239, 256, 279):
    rules += [(0x15, 0, 1, call), (0x06, 0, 0, 0x50001)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in [*rules, (0x06, 0, 0, 0x7FFF0000)]))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, struct.pack("HP", len(rules) + 1, ctypes.addressof(code))) == 0
assert libc.syscall(238, 0, 0, 0) == -1
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="numbers its system calls")
def test_a_container_with_no_numa_calls_and_no_cpu_0(tmp_path):
    model, launcher = build("granite"), [sys.executable, "-c", AS_IN_A_CONTAINER]
    result = run_engine(model, tmp_path, dtype="float32", enforce_eager=True, launcher=launcher)
    assert_logprobs_match(model, result, 2e-4)
    assert "attention layers, 1 threads" in result.log
