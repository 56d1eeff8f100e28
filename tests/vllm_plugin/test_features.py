"""vLLM's features, on small random models, against Transformers in float32."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from cpu_ops import _machine
from tests.vllm_plugin.engine import (
    HEADS,
    SHAPE,
    assert_logprobs_match,
    generate,
    generate_and_count,
    in_engine,
    run_engine,
    some_prompts,
)
from tests.vllm_plugin.test_checkpoints import write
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
    cpus = _machine.allowed_cpus()
    model, env = build(family, tie_word_embeddings=True), {"VLLM_CPU_OMP_THREADS_BIND": f"{cpus[0]}|{cpus[-1]}"}
    result = run_engine(model, tmp_path, dtype="float32", env=env, **options)
    assert_logprobs_match(model, result, 2e-4)
    assert result.log.count("cpu-ops: ISA") == 2


def before_and_after_reloading(llm, prompts, folder):
    before = generate(llm, prompts)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    llm.reset_prefix_cache()
    return generate_and_count(llm, prompts) | {"before": before["steps"]}


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_reloading_weights(family, tmp_path):
    old, new = (build(family, tie_word_embeddings=True) for _ in range(2))
    old.save_pretrained(tmp_path / "old")
    new.save_pretrained(tmp_path / "new")
    result = in_engine(
        before_and_after_reloading, tmp_path / "old", some_prompts(), str(tmp_path / "new"), dtype="float32"
    )
    assert_logprobs_match(old, SimpleNamespace(prompts=result.prompts, steps=result.before), 2e-4)
    assert_logprobs_match(new, result, 2e-4)
    assert result.plain_weights == 0


def test_reloading_quantised_weights(tmp_path):
    folders = [tmp_path / "old", tmp_path / "new"]
    for folder in folders:
        folder.mkdir()
        model = write("awq", folder)
    result = in_engine(before_and_after_reloading, folders[0], some_prompts(), str(folders[1]), dtype="float16")
    assert_logprobs_match(model, result, 0.03)


MLA = {"kv_lora_rank": 32, "q_lora_rank": None, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}


@pytest.mark.parametrize(
    ("family", "shape", "options", "words"),
    [
        ("deepseek_v2", HEADS | MLA | {"first_k_dense_replace": 2}, {}, "multi-head latent attention"),
        ("mamba", {}, {}, "state-space layers"),
        ("granite", HEADS, {"speculative_config": NGRAM}, "speculative decoding"),
    ],
)
def test_what_needs_vllms_own_build_is_refused_with_the_way_out(family, shape, options, words, tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SHAPE | shape))
    log = run_engine(model, tmp_path, **options).log
    assert f"cpu-ops does not serve {words} by itself; install vLLM's own CPU build" in log
