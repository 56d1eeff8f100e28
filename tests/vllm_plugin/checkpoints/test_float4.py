"""MXFP4 and NVFP4 checkpoints of small random models."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cpu_ops._vllm_plugin.checkpoints import float4
from tests.vllm_plugin.engine import HEADS, SHAPE, assert_logprobs_match, logprob_errors, run_engine

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_codes(*shape):
    """Returns the packed bytes and their values."""
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    return codes, E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]


def mxfp4(*shape):
    (codes, values), scales = random_codes(*shape), torch.randint(120, 123, (*shape[:-1], shape[-1] // 32))
    return codes, scales.byte(), values * (2.0 ** (scales - 127)).repeat_interleave(32, -1)


def nvfp4(n, k):
    """Each tensor has a global scale of its own, also those that vLLM merges."""
    (codes, values), scales = random_codes(n, k), (torch.rand(n, k // 16) * 400).to(torch.float8_e4m3fn)
    factor = (1 + 2 * torch.rand(())) * 4e-5
    return codes, scales, factor, values * (scales.float() * factor).repeat_interleave(16, 1)


def test_the_packed_weights_have_the_checkpoints_values():
    codes, scales, values = mxfp4(20, 96)
    assert torch.equal(float4.pack_mxfp4(codes, scales).unpack(), values)
    codes, scales, factor, values = nvfp4(20, 80)
    assert torch.equal(float4.pack_nvfp4(codes, scales, factor.expand(20, 1)).unpack(), values)
    scales.view(torch.uint8)[3, 2] = 0x7F
    with pytest.raises(ValueError, match="NVFP4 scale that is NaN"):
        float4.pack_nvfp4(codes, scales, factor.expand(20, 1))


def tensors_config(layout, with_inputs, **weights):
    weights |= {"num_bits": 4, "type": "float", "symmetric": True}
    inputs = weights | {"dynamic": "local" if layout == "nvfp4" else True} if with_inputs else None
    return {
        "quant_method": "compressed-tensors",
        "format": f"{layout}-pack-quantized",
        "config_groups": {"0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
        "ignore": ["lm_head", "re:.*gate$"],
    }


def as_tensors_nvfp4(n, k):
    codes, scales, factor, values = nvfp4(n, k)
    return values, {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / factor[None]}


def as_tensors_nvfp4_with_inputs(n, k):
    values, tensors = as_tensors_nvfp4(n, k)
    return values, tensors | {"input_global_scale": torch.ones(1)}


def as_modelopt(n, k):
    codes, scales, factor, values = nvfp4(n, k)
    return values, {"weight": codes, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.ones(())}


def as_tensors_mxfp4(n, k):
    codes, scales, values = mxfp4(n, k)
    return values, {"weight_packed": codes, "weight_scale": scales}


CHECKPOINTS = {
    "NVFP4A16": (as_tensors_nvfp4, tensors_config("nvfp4", False, strategy="tensor_group", group_size=16)),
    "NVFP4": (as_tensors_nvfp4_with_inputs, tensors_config("nvfp4", True, strategy="tensor_group", group_size=16)),
    "ModelOpt": (as_modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*gate"]}),
    "MXFP4": (
        as_tensors_mxfp4,
        tensors_config("mxfp4", False, strategy="group", group_size=32, scale_dtype="torch.uint8"),
    ),
}


def save(folder, state, quantization):
    (folder / "quantized").mkdir()
    save_file(state, folder / "quantized/model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "quantized/config.json").write_text(json.dumps(config))
    return folder / "quantized"


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_linear_layers_and_experts(name, tmp_path):
    """Every expert is chosen, so that rounding cannot change the choice."""
    quantize, quantization = CHECKPOINTS[name]
    shape = SHAPE | {"hidden_size": 128, "intermediate_size": 96}
    config = transformers.MixtralConfig(**shape, **HEADS, num_local_experts=3, num_experts_per_tok=3)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    plain, state = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}, {}
    for key, tensor in plain.items():
        if ".experts." in key or "_proj" in key:
            plain[key], tensors = quantize(*tensor.shape)
            state |= {key.removesuffix("weight") + suffix: x for suffix, x in tensors.items()}
        else:
            state[key] = tensor
    save_file(plain, tmp_path / "model.safetensors")
    result = run_engine(None, save(tmp_path, state, quantization), dtype="float16", enforce_eager=name != "NVFP4")
    assert_logprobs_match(transformers.MixtralForCausalLM.from_pretrained(tmp_path), result, 0.02)
    assert "2 expert layers" in result.log


def test_the_mxfp4_experts_of_gpt_oss(tmp_path):
    shape = SHAPE | {"hidden_size": 128, "intermediate_size": 96, "head_dim": 32, "sliding_window": 16}
    config = transformers.GptOssConfig(**shape, **HEADS, num_local_experts=3, num_experts_per_tok=3)
    model, tensors = transformers.GptOssForCausalLM(config).eval(), {}
    for name, parameter in model.named_parameters():
        if name.endswith("_proj"):  # Transformers holds an expert as [K, N].
            codes, scales, values = mxfp4(*parameter.mT.shape)
            parameter.data = values.mT.contiguous()
            tensors |= {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}
        elif name.endswith("_proj_bias"):
            parameter.data = torch.randn_like(parameter) / 2
    model.save_pretrained(tmp_path)
    state = {key: x.bfloat16() for key, x in model.state_dict().items() if not key.endswith("_proj")} | tensors
    result = run_engine(None, save(tmp_path, state, {"quant_method": "mxfp4"}), dtype="bfloat16")
    assert logprob_errors(model, result).mean() <= 0.03
    assert "2 expert layers" in result.log
