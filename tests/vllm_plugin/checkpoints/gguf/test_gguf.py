"""GGUF files from llama.cpp's converter, against the models in Transformers that they were made from."""

import json

import gguf
import pytest
import torch

from cpu_ops._runtime import machine
from tests.cases import slow_among
from tests.vllm_plugin.checkpoints.gguf.files import (
    FLOAT,
    LLAMA3_ROPE,
    SMOLLM2_VOCABULARY,
    as_nvfp4,
    convert,
    prepare,
    rewrite,
    round_like_file,
)
from tests.vllm_plugin.engine import assert_logprobs_match, logprob_errors, run_engine

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
GEMMA = {"sliding_window": 16, "query_pre_attn_scalar": 32}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "granite": GRANITE | {"tie_word_embeddings": True, "attention_bias": True},
    "granitemoe": GRANITE | EXPERTS,
    "mixtral": EXPERTS,
    "qwen2": {},
    "qwen3": {"rope_parameters": YARN},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
    | {"vocab_size": SMOLLM2_VOCABULARY},
    "gemma": {},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6},
}


def test_a_file_in_parts_is_served_compiled_with_int8_activations(llama, tmp_path):
    parts = rewrite(llama[1], tmp_path / "model.gguf", split_max_tensors=8)
    assert len(parts) == 3
    result = run_engine(None, parts[0], dtype="float32", max_model_len=512)
    assert 0.001 < logprob_errors(llama[0], result).max() < 0.15
    assert result.plain_weights == 0
    assert result.graph.count("linear + norm + silu + gate (packed 384)") == 2


@pytest.mark.usefixtures("float_activations")
@pytest.mark.parametrize("ranks", [1, 2])
def test_float_activations_give_the_logprobs_of_transformers(llama, ranks, tmp_path):
    [path] = rewrite(llama[1], tmp_path / "model.gguf")
    result = run_engine(None, path, max_model_len=512, **FLOAT, **(on_two_ranks() if ranks == 2 else {}))
    assert_logprobs_match(llama[0], result, 0.001)


def on_two_ranks():
    cpus = machine.allowed_cpus()
    return {"tensor_parallel_size": 2, "env": {"VLLM_CPU_OMP_THREADS_BIND": f"{cpus[0]}|{cpus[-1]}"}}


@pytest.mark.usefixtures("float_activations")
def test_two_ranks_share_each_expert(tmp_path):
    model, source = convert("mixtral", tmp_path, **EXPERTS)
    round_like_file(model)
    [path] = rewrite(source, tmp_path / "model.gguf")
    assert_logprobs_match(model, run_engine(None, path, **FLOAT, **on_two_ranks()), 0.002)


@pytest.mark.usefixtures("float_activations")
@pytest.mark.parametrize("family", slow_among(FAMILIES, "mixtral", "qwen2", "qwen3_moe", "gemma", "gemma2"))
def test_each_architecture(family, tmp_path):
    model, source = convert(family, tmp_path, **FAMILIES[family])
    round_like_file(model)
    [path] = rewrite(source, tmp_path / "model.gguf")
    assert_logprobs_match(model, run_engine(None, path, **FLOAT), 0.002)


def test_llama_3s_scaling_is_found_from_its_divisors(llama):
    assert json.loads((prepare(llama[1]) / "config.json").read_text())["rope_parameters"] == LLAMA3_ROPE


@pytest.mark.usefixtures("float_activations")
def test_nvfp4_experts_with_a_scale_each(tmp_path):
    model, source = convert("mixtral", tmp_path, **EXPERTS)
    round_like_file(model)
    experts, kinds = model.model.layers[1].mlp.experts, gguf.GGMLQuantizationType

    def edit(metadata, tensors):
        for name, weight in zip(
            ("gate", "up", "down"), (*experts.gate_up_proj.data.chunk(2, 1), experts.down_proj.data), strict=True
        ):
            scales = torch.rand(4) / 20
            blocks, values = as_nvfp4(weight.shape, scales[:, None, None])
            weight.copy_(values)
            tensors[f"blk.1.ffn_{name}_exps.weight"] = blocks, kinds.NVFP4
            tensors[f"blk.1.ffn_{name}_exps.scale"] = scales.numpy(), kinds.F32

    [path] = rewrite(source, tmp_path / "model.gguf", edit)
    assert_logprobs_match(model, run_engine(None, path, **FLOAT), 0.002)
