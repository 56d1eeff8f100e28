"""`--quantization cpu_int12`, `cpu_int8` and `cpu_int4`."""

import pytest
import torch

from cpu_ops._weights.formats.blocks import BlockFormat
from cpu_ops._weights.packed_weight import PackedWeight
from tests.vllm_plugin.engine import assert_logprobs_match, logprob_errors, run_engine
from tests.vllm_plugin.test_models import build


def round_weights(model, quantize):
    """These models are narrow, so with int4 most layers have 5 bits."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and "router" not in name:
            has_six_bits = any(word in name for word in ("v_proj", "down_proj", "embed", "lm_head"))
            type_name = {"int12": "INT12", "int8": "ROT8", "int4": "ROT6" if has_six_bits else "ROT5"}[quantize]
            packed = PackedWeight(*BlockFormat.quantize(parameter.flatten(0, -2), type_name))
            parameter.data = packed.unpack().view_as(parameter)


@pytest.mark.parametrize(
    ("family", "quantize", "options"),
    [
        ("granitemoe", "int4", {}),
        ("qwen3", "int8", {"tie_word_embeddings": False}),
        ("qwen2", "int4", {}),
    ],
)
def test_each_layer_gets_the_type_of_the_recipe(family, quantize, options, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CPU_INT4_W4A8", "0")
    model = build(family, **options)
    model.save_pretrained(tmp_path)
    result = run_engine(None, tmp_path, quantization=f"cpu_{quantize}", dtype="float32", enforce_eager=True)
    assert logprob_errors(model, result).max() > 0.002
    round_weights(model, quantize)
    assert_logprobs_match(model, result, 0.001)
    assert result.plain_weights < 1000  # The routers.


def test_int12_is_close_to_the_plain_model_in_linear_layers_experts_and_the_head(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CPU_INT4_W4A8", "0")  # It does not concern int12.
    model = build("granitemoe", tie_word_embeddings=False)
    result = run_engine(model, tmp_path, quantization="cpu_int12", dtype="float32", enforce_eager=True)
    plain = logprob_errors(model, result).max()
    round_weights(model, "int12")
    assert logprob_errors(model, result).max() < plain / 2 < 0.005
    assert result.plain_weights < 1000


def test_it_is_compiled_and_fused_with_int8_activations(tmp_path):
    model = build("granite")
    result = run_engine(model, tmp_path, quantization="cpu_int4", dtype="float32")
    round_weights(model, "int4")
    errors = logprob_errors(model, result)
    assert torch.tensor(0.001) < errors.max() < 0.15
    assert result.graph.count("linear + norm + silu + gate") == 2
