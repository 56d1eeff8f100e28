"""LoRA adapters, against Transformers with each adapter merged into the weights."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.vllm_plugin.engine import crowd_of_prompts, generate, in_engine, logprob_errors
from tests.vllm_plugin.speculation.streams import VOCABULARY, install_liar
from tests.vllm_plugin.test_models import build

TARGETS = [["q_proj", "v_proj", "up_proj", "down_proj"], ["k_proj", "o_proj", "gate_proj", "lm_head", "embed_tokens"]]
CHOICES = [1, None, 0, 1]  # The adapter of each of `crowd_of_prompts`.


def save_adapter(model, targets, folder):
    """Returns a copy of the model into which the adapter is merged."""
    merged, tensors = copy.deepcopy(model), {}
    for name, layer in merged.named_modules():
        if name.endswith(tuple(targets)):
            is_embedding = name.endswith("embed_tokens")
            weight = layer.weight.data.t() if is_embedding else layer.weight.data
            a, b = torch.randn(8, weight.shape[1]) / 8, torch.randn(len(weight), 8) / 8
            weight += b @ a
            key = f"base_model.model.{name}." + ("lora_embedding_{}" if is_embedding else "lora_{}.weight")
            tensors |= {key.format("A"): a, key.format("B"): b}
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
    ],
    ids=lambda x: x if isinstance(x, str) else ", ".join(x),
)
def test_a_batch_of_mixed_adapters(family, options, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    model = build(family, tie_word_embeddings=False, vocab_size=VOCABULARY)
    model.save_pretrained(tmp_path)
    merged = {None: model} | {i: save_adapter(model, x, tmp_path / str(i)) for i, x in enumerate(TARGETS)}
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
