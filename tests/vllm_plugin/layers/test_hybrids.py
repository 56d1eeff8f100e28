"""Models with recurrent layers or latent attention, small and random, against Transformers."""

import json
import re

import pytest
import torch
import transformers

from tests.cases import slow_among
from tests.vllm_plugin.engine import (
    HEADS,
    SHAPE,
    assert_logprobs_match,
    crowd_of_prompts,
    generate,
    in_engine,
    logprob_errors,
    run_engine,
)
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import FAMILIES

DENSE = SHAPE | HEADS
DELTA = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 56}
MAMBA = {"mamba_n_heads": 6, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 1, "mamba_chunk_size": 16}

# Each family's configuration, and an op that its graph must have.
MODELS = {
    "qwen3_next": (DENSE | DELTA | QWEN_EXPERTS, "gated_delta_rule"),
    "qwen3_5_text": (DENSE | DELTA, "gated_delta_rule"),
    "granitemoehybrid": (
        DENSE
        | MAMBA
        | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 136}
        | {"position_embedding_type": "nope", "attention_multiplier": 0.2},
        "mamba2",
    ),
    # vLLM reads `conv_dim` and `block_dim`, which published checkpoints have.
    "lfm2": (DENSE | {"layer_types": ["conv", "full_attention"], "conv_dim": 96, "block_dim": 96}, "causal_conv"),
    "nemotron_h": (
        {key: x for key, x in DENSE.items() if key != "num_hidden_layers"}
        | {"hybrid_override_pattern": "M*E-", "head_dim": 24, "mamba_num_heads": 4, "mamba_head_dim": 40}
        | {"ssm_state_size": 16, "n_groups": 2, "chunk_size": 16, "n_routed_experts": 4, "moe_intermediate_size": 40}
        | {"moe_shared_expert_intermediate_size": 56, "time_step_min": 1e-9},
        "mamba2",
    ),
    "mamba2": (
        SHAPE
        | {"intermediate_size": 192, "num_heads": 6, "head_dim": 32, "n_groups": 1, "state_size": 16, "chunk_size": 16},
        "mamba2",
    ),
    "deepseek_v3": (FAMILIES["deepseek_v3"], "latent_attention"),
    "deepseek_v2": (
        FAMILIES["deepseek_v3"]
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "scoring_func": "softmax"},
        "latent_attention",
    ),
}
RECURRENT = [family for family, (_, op) in MODELS.items() if op != "latent_attention"]


def build(family, **changes):
    config = transformers.AutoConfig.for_model(family, **MODELS[family][0] | changes)
    vars(config).update({key: x for key, x in MODELS[family][0].items() if key in ("conv_dim", "block_dim")})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", ".D", "A_log")):  # With their first values, the state would hardly matter.
            torch.nn.init.normal_(parameter, mean=-2 * name.endswith("A_log"), std=0.3)
        elif "conv" in name.split(".")[-2]:
            torch.nn.init.normal_(parameter, std=0.5)
    return model


def assert_errors_below(errors, median, all_but_two):
    """Rounding can send a token to another expert, which moves its logprob by any amount."""
    assert errors.median() < median
    assert errors.sort().values[-3] < all_but_two


def serve_in_every_way(llm, prompts):
    """Together, alone from the prefix cache, alone with none, and together with so few blocks that some must leave."""
    from cpu_ops._vllm_plugin.patches import bursts

    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    together = generate(llm, prompts)
    cached = [generate(llm, [prompt])["steps"][0] for prompt in prompts]
    (hit,) = llm.generate({"prompt_token_ids": max(prompts, key=len)}, _one_token())
    alone = [llm.reset_prefix_cache() and generate(llm, [prompt])["steps"][0] for prompt in prompts]

    # Preempts every running request in the middle of its answer.
    llm.reset_prefix_cache()
    bursts._SLOTS = 1
    schedule, preemptions = scheduler.schedule, []

    def schedule_after_preempting(*arguments, **options):
        for request in [x for x in scheduler.running if x.num_output_tokens >= 3 and not x.num_preemptions]:
            scheduler.running.remove(request)
            scheduler._preempt_request(request, 0.0)
            preemptions.append(request)
        return schedule(*arguments, **options)

    scheduler.schedule = schedule_after_preempting
    preempted = generate(llm, prompts)["steps"]
    others = {"cached": cached, "alone": alone, "preempted": preempted}
    return together | others | {"cached_tokens": hit.num_cached_tokens, "preemptions": len(preemptions)}


def _one_token():
    import vllm

    return vllm.SamplingParams(max_tokens=1, detokenize=False)


def long_crowd():
    """vLLM makes a hybrid's blocks as large as its state, so only a long prompt fills one."""
    return [*crowd_of_prompts(), torch.randint(3, 256, (300,)).tolist()]


@pytest.mark.parametrize("family", slow_among(MODELS, "deepseek_v2", "granitemoehybrid"))
def test_compiled_it_is_right_and_has_the_same_bits_however_it_is_served(family, tmp_path):
    model = build(family)
    model.save_pretrained(tmp_path)
    options = {"dtype": "float32", "max_model_len": 512, "enable_prefix_caching": True, "block_size": None}
    result = in_engine(serve_in_every_way, tmp_path, long_crowd(), **options | {"max_num_batched_tokens": 160})
    assert_logprobs_match(model, result, 3e-4)
    assert result.cached_tokens > 0
    assert result.preemptions == 5
    assert result.steps == result.cached == result.alone == result.preempted
    assert MODELS[family][1] in result.graph
    assert "Decode steps are replayed" in result.log
    assert bool(re.search(r"cpu-ops: ISA .* [1-9] recurrent layers", result.log)) == (family in RECURRENT)


@pytest.mark.parametrize("family", MODELS)
def test_uncompiled_in_bfloat16_with_no_prefix_caching(family, tmp_path):
    model = build(family).bfloat16()
    options = {"max_model_len": 512, "enforce_eager": True, "enable_prefix_caching": False}
    result = run_engine(model, tmp_path, long_crowd(), **options)
    assert_errors_below(logprob_errors(model.float(), result), median=0.03, all_but_two=0.3)


@pytest.mark.parametrize("family", slow_among(MODELS, *MODELS.keys() - {"nemotron_h", "deepseek_v3"}))
def test_quantised_at_load(family, tmp_path):
    model = build(family)
    result = run_engine(model, tmp_path, dtype="float32", max_model_len=512, quantization="cpu_int8")
    assert_errors_below(errors := logprob_errors(model, result), median=0.05, all_but_two=0.3)
    assert errors.median() > 1e-4


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "deepseek_v3"])
def test_two_ranks(family, tmp_path):
    model, env = build(family), {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    result = run_engine(model, tmp_path, dtype="float32", max_model_len=512, tensor_parallel_size=2, env=env)
    assert_logprobs_match(model, result, 3e-4)


def generate_and_measure_the_cache(llm, prompts):
    (group,) = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups
    spec = next(iter(group.kv_cache_specs.values()))
    return generate(llm, prompts) | {"bytes_per_token": spec.page_size_bytes // spec.block_size}


@pytest.mark.parametrize(("cache", "size"), [("auto", (32 + 8) * 4), ("fp8", 2 * 4 * (24 + 8))])
def test_the_cache_holds_the_latent_once_unless_it_is_float8(cache, size, tmp_path):
    model = build("deepseek_v3")
    model.save_pretrained(tmp_path)
    options = {"dtype": "float32", "max_model_len": 512, "enforce_eager": True, "kv_cache_dtype": cache}
    result = in_engine(generate_and_measure_the_cache, tmp_path, crowd_of_prompts(), **options)
    assert result.bytes_per_token == size
    if cache == "fp8":
        assert_errors_below(logprob_errors(model, result), median=0.1, all_but_two=0.5)
    else:
        assert_logprobs_match(model, result, 3e-4)
    assert ("latent attention is expanded" in result.log) == (cache == "fp8")


@pytest.mark.slow
def test_deepseek_in_fp8_blocks(tmp_path):
    """Its published checkpoints have a scale for each block of 128 x 128, in every projection and expert."""
    from safetensors.torch import load_file, save_file

    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "kv_lora_rank": 128, "q_lora_rank": 128}
    sizes |= {"qk_nope_head_dim": 96, "qk_rope_head_dim": 32, "v_head_dim": 32, "initializer_range": 0.05}
    build("deepseek_v3", **sizes).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    quantised, rounded = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if "_proj" in name:
            n, k = weight.shape
            scales = (1 + torch.rand(-(-n // 128), k // 128)) * weight.abs().max() / 448
            spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n]
            quantised |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            rounded[name] = quantised[name].float() * spread
    save_file(rounded, tmp_path / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager").cpu()
    model.load_state_dict({name: x.clone() for name, x in model.state_dict().items()}, assign=True)
    save_file(quantised, tmp_path / "model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config))

    result = run_engine(None, tmp_path, dtype="float16", max_model_len=512)
    assert_logprobs_match(model, result, 1e-2)
    assert "latent_attention" in result.graph


def test_the_state_is_float32_whatever_the_checkpoint_prefers(tmp_path):
    model = build("nemotron_h", mamba_ssm_cache_dtype="float16")
    options = {"dtype": "float32", "max_model_len": 512, "enforce_eager": True}
    assert_logprobs_match(model, run_engine(model, tmp_path, **options), 3e-4)
    log = run_engine(None, tmp_path, mamba_ssm_cache_dtype="float16", **options).log
    assert "does not serve a recurrent state in float16" in log


def test_the_4_bit_copy_is_refused_if_it_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setenv("CPU_OPS_SPECULATE", "self")
    log = run_engine(build("mamba2"), tmp_path, dtype="float32").log
    assert "cannot obey CPU_OPS_SPECULATE=self with recurrent layers" in log


def test_a_state_in_float16_is_refused_with_the_way_out(tmp_path):
    log = run_engine(build("mamba2"), tmp_path, dtype="float32", mamba_ssm_cache_dtype="float16").log
    assert "does not serve a recurrent state in float16 (--mamba-ssm-cache-dtype float32 is served); if you" in log


def add_an_unknown_recurrent_layer(folder):
    from vllm import EngineArgs
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    from cpu_ops._vllm_plugin.refusal import Refusal
    from cpu_ops._vllm_plugin.runner import loading

    class Unknown(torch.nn.Module, MambaBase):
        pass

    Unknown.__abstractmethods__ = frozenset()
    with loading.building(EngineArgs(str(folder)).create_engine_config()), pytest.raises(Refusal) as refusal:
        torch.nn.Sequential(Unknown())
    return {"refusal": str(refusal.value)}


def test_another_kind_of_recurrent_layer_is_refused_as_it_is_built(tmp_path):
    build("mamba2").save_pretrained(tmp_path)
    assert "recurrent layers of the class Unknown" in in_process(add_an_unknown_recurrent_layer, tmp_path).refusal
