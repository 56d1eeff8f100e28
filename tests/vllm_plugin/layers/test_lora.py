"""LoRA adapters, against Transformers with each adapter merged into the weights."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.vllm_plugin.engine import crowd_of_prompts, generate, in_engine, logprob_errors
from tests.vllm_plugin.speculation.streams import VOCABULARY, install_liar
from tests.vllm_plugin.test_models import FAMILIES, build

TARGETS = [["q_proj", "v_proj", "up_proj", "down_proj"], ["k_proj", "o_proj", "gate_proj", "lm_head", "embed_tokens"]]
MOE_TARGETS = [["q_proj", "v_proj"], ["experts"]]
CHOICES = [1, None, 0, 1]  # The adapter of each of `crowd_of_prompts`.


def adapt_experts(layer, key, family):
    """Merges an adapter into each expert. Returns its tensors, as PEFT saves them for that family."""
    tensors = {}
    if family == "gpt_oss":  # Its weights are transposed, and each has one pair of matrices for all experts.
        for suffix, weights in ((".base_layer", layer.gate_up_proj.data.mT), ("", layer.down_proj.data.mT)):
            experts, n, k = weights.shape
            a, b = torch.randn(experts, 8, k) / 8, torch.randn(experts, n, 8) / 8
            weights += b @ a
            tensors |= {
                f"{key}{suffix}.lora_A.weight": a.flatten(0, 1),
                f"{key}{suffix}.lora_B.weight": b.permute(1, 2, 0).flatten(1),
            }
        return tensors
    projections = (*layer.gate_up_proj.data.chunk(2, 1), layer.down_proj.data)
    for name, weights in zip(("gate_proj", "up_proj", "down_proj"), projections, strict=True):
        for expert, weight in enumerate(weights):
            a, b = torch.randn(8, weight.shape[1]) / 4, torch.randn(len(weight), 8) / 4
            weight += b @ a
            tensors |= {f"{key}.{expert}.{name}.lora_A.weight": a, f"{key}.{expert}.{name}.lora_B.weight": b}
    return tensors


def save_adapter(model, targets, folder):
    """Returns a copy of the model into which the adapter is merged."""
    merged, tensors = copy.deepcopy(model), {}
    for name, layer in merged.named_modules():
        if name.endswith(tuple(targets)) and hasattr(layer, "weight"):
            is_embedding = name.endswith("embed_tokens")
            weight = layer.weight.data.t() if is_embedding else layer.weight.data
            a, b = torch.randn(8, weight.shape[1]) / 8, torch.randn(len(weight), 8) / 8
            weight += b @ a
            key = f"base_model.model.{name}." + ("lora_embedding_{}" if is_embedding else "lora_{}.weight")
            tensors |= {key.format("A"): a, key.format("B"): b}
        elif name.endswith(".experts") and "experts" in targets:
            tensors |= adapt_experts(layer, f"base_model.model.{name}", model.config.model_type)
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": targets}))
    save_file(tensors, folder / "adapter_model.safetensors")
    return merged


def together_alone_and_with_drafts(llm, prompts, folder):
    from vllm.lora.request import LoRARequest

    adapters = [None if i is None else LoRARequest(str(i), i + 1, f"{folder}/{i}") for i in CHOICES]
    together = generate(llm, prompts, lora_request=adapters)
    llm.reset_prefix_cache()
    alone = [generate(llm, [prompt], lora_request=x)["steps"][0] for prompt, x in zip(prompts, adapters, strict=True)]

    sequences = [[*prompt, *(token for token, _ in steps)] for prompt, steps in zip(prompts, alone, strict=True)]
    llm.collective_rpc(install_liar, args=(sequences,))
    with_drafts = generate(llm, prompts, lora_request=adapters)["steps"]
    (accepted,) = [x.value for x in llm.get_metrics() if x.name == "vllm:spec_decode_num_accepted_tokens"]
    return together | {"alone": alone, "with_drafts": with_drafts, "accepted": accepted}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        pytest.param("qwen3", {}, marks=pytest.mark.slow),
        ("qwen3", {"quantization": "cpu_int8"}),
        ("qwen3", {"enforce_eager": True}),
        pytest.param("qwen3", {"max_loras": 1}, marks=pytest.mark.slow),
        ("qwen3", {"tensor_parallel_size": 2}),
        ("qwen2_moe", {}),
        pytest.param("qwen2_moe", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("qwen2_moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=pytest.mark.slow),
        pytest.param("qwen2_moe", {"quantization": "cpu_int8"}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", {}, marks=pytest.mark.slow),
    ],
    ids=lambda x: x if isinstance(x, str) else ", ".join(x),
)
def test_a_batch_of_mixed_adapters(family, options, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    # All experts are chosen, so that rounding cannot change the choice.
    experts = {name: 4 for name in FAMILIES[family] if name.startswith("num_") and "experts" in name}
    model = build(family, tie_word_embeddings=False, vocab_size=VOCABULARY, **experts)
    model.save_pretrained(tmp_path)
    merged = {None: model} | {
        i: save_adapter(model, x, tmp_path / str(i)) for i, x in enumerate(MOE_TARGETS if experts else TARGETS)
    }
    options = {"dtype": "float16", "enable_lora": True, "max_loras": 2} | options
    options |= {"enable_lora_embedding_modules": True, "disable_log_stats": False}
    result = in_engine(together_alone_and_with_drafts, tmp_path, crowd_of_prompts(), str(tmp_path), **options)

    for choice, prompt, steps in zip(CHOICES, result.prompts, result.steps, strict=True):
        request = SimpleNamespace(prompts=[prompt], steps=[steps])
        assert logprob_errors(merged[choice], request).max() < (0.15 if "quantization" in options else 0.02)
        assert choice is None or logprob_errors(model, request).max() > 0.3
    assert result.steps == result.alone == result.with_drafts
    assert result.accepted > 4  # The request with no adapter has room for no more.
    assert ("Decode steps are replayed" in result.log) == ("enforce_eager" not in options)
