"""Quantising a plain checkpoint as it loads, quantised embeddings and heads, and what is refused at start-up."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.cases import slow_among
from tests.vllm_plugin.checkpoints.test_checkpoints import packed_tensors, tensors_config
from tests.vllm_plugin.engine import assert_logprobs_match, run_engine
from tests.vllm_plugin.test_models import build

EAGER = {"dtype": "float16", "enforce_eager": True}
MERGED = [["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["mlp.gate_proj", "mlp.up_proj"]]


def largest_in_blocks(weight):
    largest = F.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
    return torch.kron(largest, torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]


# The magnitude that each method maps to FP8's largest value.
LARGEST = {
    "fp8": lambda weight: weight.abs().max(),
    "fp8_per_tensor": lambda weight: weight.abs().max(),
    "fp8_per_channel": lambda weight: weight.abs().amax(1, keepdim=True),
    "fp8_per_block": largest_in_blocks,
}


def round_to_fp8(parts, method):
    """Rounds tensors in place, as the one weight into which vLLM merges them."""
    scale = LARGEST[method](torch.cat(parts)) / 448
    rounded = (torch.cat(parts) / scale).to(torch.float8_e4m3fn).float() * scale
    torch._foreach_copy_(parts, rounded.split([len(part) for part in parts]))


@pytest.mark.parametrize("method", slow_among(LARGEST, "fp8_per_block"))
def test_a_plain_checkpoint_is_quantised_to_fp8_as_it_loads(method, tmp_path):
    model = build("granite").half().float()
    model.save_pretrained(tmp_path)
    for layer in model.model.layers:
        for names in [*MERGED, ["self_attn.o_proj"], ["mlp.down_proj"]]:
            round_to_fp8([layer.get_submodule(name).weight.data for name in names], method)
    result = run_engine(None, tmp_path, quantization=method, **EAGER | {"enforce_eager": method != "fp8"})
    assert_logprobs_match(model, result, 0.01)
    assert result.plain_weights == model.get_input_embeddings().weight.numel()


@pytest.mark.parametrize("method", ["fp8", "fp8_per_channel", "fp8_per_block"])
def test_experts_are_quantised_to_fp8_as_they_load(method, tmp_path):
    """Every expert is chosen, so that rounding cannot change the choice."""
    model = build("granitemoe", num_local_experts=3, num_experts_per_tok=3).half().float()
    model.save_pretrained(tmp_path)
    for expert in (expert for x in model.parameters() if x.dim() == 3 for expert in x.data):
        round_to_fp8([expert], method)
    options = {"quantization": method, "quantization_config": {"ignore": ["re:.*self_attn.*"]}}
    assert_logprobs_match(model, run_engine(None, tmp_path, **options, **EAGER), 0.01)


@pytest.mark.parametrize(
    ("family", "options", "error"),
    [
        ("granite", {"quantization": "mxfp8"}, "cpu-ops does not serve --quantization mxfp8 (it quantises a plain"),
        ("granite", {"quantization": "experts_int8"}, "cpu-ops does not serve --quantization experts_int8 (it"),
        (
            "granite",
            {"quantization": "online", "quantization_config": {"targets": {"*.o_proj": "mxfp4"}}},
            "cpu-ops does not serve --quantization-config with mxfp4 (it",
        ),
        (
            "granite",
            {"quantization": "fp8_per_tensor", "quantization_config": {"linear": "mxfp8"}},
            "cpu-ops does not serve --quantization-config with mxfp8",
        ),
    ],
)
def test_other_schemes_for_a_plain_checkpoint_are_refused_by_their_option(family, options, error, tmp_path):
    log = run_engine(build(family), tmp_path, **EAGER | options | {"dtype": "bfloat16"}).log
    assert error in log
    assert "checkpoints quantised with" not in log


def declare(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def test_another_kind_of_checkpoint_is_refused_by_its_method(tmp_path):
    build("granite").save_pretrained(tmp_path)
    declare(tmp_path, {"quant_method": "modelopt", "quant_algo": "MXFP8"})
    assert (
        "cpu-ops does not serve checkpoints quantised with modelopt_mxfp8"
        in run_engine(None, tmp_path, **EAGER | {"dtype": "bfloat16"}).log
    )


def write_one_layer(folder, name, bits, group_size):
    """Returns a model in which the layer `name` alone is quantised, and saves it for compressed-tensors."""
    model = build("qwen3", tie_word_embeddings=False)
    weight = model.get_submodule(name).weight
    values = torch.randint(-(1 << (bits - 1)), 1 << (bits - 1), weight.shape, dtype=torch.int8)
    scales = (0.5 + torch.rand(len(values), values.shape[1] // group_size)) * 0.3 / (1 << bits)
    weight.data = values * scales.repeat_interleave(group_size, 1)
    model.save_pretrained(folder)
    state = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items() if key != f"{name}.weight"}
    tensors = packed_tensors(bits)({"values": values, "scales": scales, "zero_points": None})
    save_file(state | {f"{name}.{key}": x for key, x in tensors.items()}, folder / "model.safetensors")
    groups = {"strategy": "channel"} if scales.shape[1] == 1 else {"strategy": "group", "group_size": group_size}
    quantization = tensors_config(bits, **groups) | {"ignore": []}
    quantization["config_groups"]["0"]["targets"] = [name]
    declare(folder, quantization)
    return model


@pytest.mark.parametrize(
    ("name", "bits", "group_size", "eager"),
    [
        ("model.embed_tokens", 4, 32, False),
        ("model.embed_tokens", 8, 96, True),
        ("model.embed_tokens", 2, 16, True),
        ("lm_head", 4, 32, True),
    ],
)
def test_a_quantised_embedding_or_head(name, bits, group_size, eager, tmp_path):
    model = write_one_layer(tmp_path, name, bits, group_size)
    assert_logprobs_match(model, run_engine(None, tmp_path, dtype="float16", enforce_eager=eager), 0.02)
