"""vLLM's features, on small random models, against Transformers in float32."""

import json
import platform
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from cpu_ops._runtime import machine
from tests.vllm_plugin.engine import (
    assert_logprobs_match,
    generate,
    in_engine,
    run_engine,
    some_prompts,
)
from tests.vllm_plugin.test_models import build

pytestmark = pytest.mark.slow


def with_and_without_adapter(llm, prompts, folder):
    from vllm.lora.request import LoRARequest

    return generate(llm, prompts * 2, lora_request=[None] * len(prompts) + [LoRARequest("a", 1, folder)] * len(prompts))


def test_lora(tmp_path):
    model, adapter, targets = build("qwen3"), tmp_path / "adapter", ["q_proj", "v_proj", "up_proj", "down_proj"]
    model.save_pretrained(tmp_path)
    layers = {name: layer for name, layer in model.named_modules() if name.endswith(tuple(targets))}
    factors = {
        name: (torch.randn(8, x.in_features) / 8, torch.randn(x.out_features, 8) / 8) for name, x in layers.items()
    }
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": targets}))
    save_file(
        {
            f"base_model.model.{name}.lora_{k}.weight": x
            for name in layers
            for k, x in zip("AB", factors[name], strict=True)
        },
        adapter / "adapter_model.safetensors",
    )
    result = in_engine(
        with_and_without_adapter, tmp_path, some_prompts(), str(adapter), dtype="float16", enable_lora=True
    )

    assert_logprobs_match(model, SimpleNamespace(prompts=result.prompts[:3], steps=result.steps[:3]), 0.02)
    for name, (a, b) in factors.items():
        layers[name].weight.data += b @ a
    assert_logprobs_match(model, SimpleNamespace(prompts=result.prompts[3:], steps=result.steps[3:]), 0.02)
    assert "9 linear layers" in result.log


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
