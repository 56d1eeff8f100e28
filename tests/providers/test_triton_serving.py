"""A real `vllm serve` with Triton-CPU installed, which Inductor notices whichever provider is chosen."""

import json
from types import SimpleNamespace

import pytest

from cpu_ops._cli.timing.server import serve
from tests.vllm_plugin.engine import STEPS, assert_logprobs_match, some_prompts
from tests.vllm_plugin.test_models import build

triton = pytest.importorskip("triton")
pytestmark = [pytest.mark.native, pytest.mark.skipif("cpu" not in triton.backends.backends, reason="needs Triton-CPU")]


@pytest.mark.parametrize("provider", ["native", "triton"])
def test_a_model_is_served(provider, tmp_path):
    model, prompts = build("qwen3"), some_prompts()
    model.save_pretrained(tmp_path)
    profiler = {"profiler": "torch", "torch_profiler_dir": str(tmp_path), "torch_profiler_use_gzip": False}
    flags = ["--dtype", "float32", "--skip-tokenizer-init", "--max-num-batched-tokens", "64", "--max-num-seqs", "4"]
    flags += ["--return-tokens-as-token-ids", "--profiler-config", json.dumps(profiler)]
    options = {"max_tokens": STEPS, "top_k": 20, "top_p": 0.9, "logprobs": 0, "ignore_eos": True}
    with serve(str(tmp_path), flags, tmp_path / "log", env={"CPU_OPS_PROVIDER": provider}) as server:
        server.open("/start_profile", unused=0).close()
        choices = server.post("/v1/completions", prompt=prompts, return_token_ids=True, **options)["choices"]
        server.open("/stop_profile", unused=0).close()

    steps = [list(zip(x["token_ids"], x["logprobs"]["token_logprobs"], strict=True)) for x in choices]
    assert_logprobs_match(model, SimpleNamespace(prompts=prompts, steps=steps), 2e-4)
    assert f"provider {provider}, 9 linear layers, 2 attention layers" in server.log.read_text()
    trace = "".join(path.read_text() for path in tmp_path.glob("*.pt.trace.json"))
    assert "## Call CompiledFxGraph" in trace
    for op in ("linear", "write_kv_cache", "paged_attention"):
        assert (f"cpu_ops::_triton_{op}" in trace) == (provider == "triton")
