"""Small random models in an engine of their own, against Transformers."""

import json

import pytest
import torch
import transformers
from expecttest import assert_expected_inline

import cpu_ops
from cpu_ops._runtime import machine
from tests.vllm_plugin.engine import HEADS, SHAPE, assert_logprobs_match, run_engine
from tests.vllm_plugin.process import serve


def granite():
    config = transformers.GraniteConfig(
        **SHAPE, **HEADS, residual_multiplier=0.22, attention_multiplier=0.2, tie_word_embeddings=True
    )
    return transformers.GraniteForCausalLM(config)


def test_eager_logprobs_match_in_float32_and_no_plain_weight_is_kept(tmp_path):
    model = granite().eval()
    result = run_engine(model, tmp_path, dtype="float32", enforce_eager=True)
    assert_logprobs_match(model, result, 1e-4)
    assert "9 linear layers, 2 attention layers" in result.log
    assert result.plain_weights == 0
    assert result.log.count("Decode steps are not replayed, because the model is not compiled") == 1


def compiled_graph(model, folder):
    """In bfloat16, where vLLM's own models add the residual in float32."""
    result = run_engine(model.bfloat16().eval(), folder, dtype="bfloat16")
    assert_logprobs_match(model.float(), result, 0.06)
    return result.graph


def test_llama_is_fused_through_the_transformers_back_end(tmp_path):
    graph = compiled_graph(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE, **HEADS)), tmp_path)
    assert_expected_inline(
        graph,
        """\
stock: embedding
linear + norm (packed 192)
stock: clone cos mul rotary_write sin split_with_sizes
paged_attention
linear + residual (packed 96)
linear + norm + silu + gate (packed 272)
linear + residual (packed 96)
linear + norm (packed 192)
stock: index rotary_write split_with_sizes
paged_attention
stock: index
linear + residual (packed 96)
linear + norm + silu + gate (packed 272)
linear + residual (packed 96)
stock: add copy_ full index_put mean mul pow rsqrt""",
    )


def test_qwen3_is_fused(tmp_path):
    graph = compiled_graph(
        transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SHAPE, **HEADS, head_dim=24)), tmp_path
    )
    assert_expected_inline(
        graph,
        """\
stock: embedding
linear + norm (packed 192)
stock: index rotary_write split_with_sizes
paged_attention
linear + residual (packed 96)
linear + norm + silu + gate (packed 272)
linear + residual (packed 96)
linear + norm (packed 192)
stock: index rotary_write split_with_sizes
paged_attention
stock: index
linear + residual (packed 96)
linear + norm + silu + gate (packed 272)
linear + residual (packed 96)
stock: add copy_ full index_put mean mul pow rsqrt""",
    )


def test_granite_is_fused(tmp_path):
    assert_expected_inline(
        compiled_graph(granite(), tmp_path),
        """\
stock: convert_element_type
_unpack_rows
linear + norm (packed 192)
stock: index rotary_write split_with_sizes
paged_attention
linear + scale + residual (packed 96)
linear + norm + silu + gate (packed 272)
linear + scale + residual (packed 96)
linear + norm (packed 192)
stock: index rotary_write split_with_sizes
paged_attention
stock: index
linear + scale + residual (packed 96)
linear + norm + silu + gate (packed 272)
linear + scale + residual (packed 96)
stock: add copy_ full index_put mean mul pow rsqrt""",
    )


def test_what_we_cannot_serve_is_refused_at_start_up(tmp_path):
    result = run_engine(granite(), tmp_path, kv_cache_dtype="fp8_inc", enforce_eager=True)
    assert "--kv-cache-dtype is fp8_inc, but cpu-ops takes auto" in result.log


@pytest.mark.skipif(not machine.is_zen_with_avx512(), reason="zentorch takes bfloat16 only on Zen with AVX-512")
def test_bfloat16_runs_on_zentorch(tmp_path):
    model = granite().bfloat16().eval()
    result = run_engine(model, tmp_path, dtype="bfloat16", env={"CPU_OPS_PROVIDER": "zentorch"})
    assert_logprobs_match(model.float(), result, 0.06)
    assert "provider zentorch, 9 linear layers" in result.log
    assert result.graph.count("on zentorch") == 8


@pytest.mark.skipif("avx2" not in cpu_ops.available_isas(), reason="zentorch needs AVX2")
def test_vllm_serve_on_zentorch(tmp_path):
    model, prompt = granite().eval(), torch.randint(3, 256, (40,)).tolist()
    model.save_pretrained(tmp_path)
    profiler = {"profiler": "torch", "torch_profiler_dir": str(tmp_path), "torch_profiler_use_gzip": False}
    flags = ["--dtype", "float32", "--skip-tokenizer-init", "--profiler-config", json.dumps(profiler)]
    with serve(str(tmp_path), flags, tmp_path / "log", env={"CPU_OPS_PROVIDER": "zentorch"}) as server:
        server.open("/start_profile", unused=0).close()
        options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        tokens = server.post("/v1/completions", prompt=prompt, **options)["choices"][0]["token_ids"]
        server.open("/stop_profile", unused=0).close()
    assert tokens == model(torch.tensor([prompt + tokens])).logits[0, 39:-1].argmax(-1).tolist()
    assert "provider zentorch, 9 linear layers" in server.log.read_text()
    trace = "".join(path.read_text() for path in tmp_path.glob("*.pt.trace.json"))
    assert all(op in trace for op in ("zentorch_linear_unary", "zentorch_linear_binary_binary", "paged_attention"))
