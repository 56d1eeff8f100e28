"""GPTQ, AWQ and FP8 checkpoints of a small random model, packed by vLLM's own utilities, and the float8 cache."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cpu_ops._testing import reference
from cpu_ops._testing.samples import quantized_weight
from tests.cases import slow_among
from tests.vllm_plugin.engine import HEADS, SHAPE, assert_logprobs_match, logprob_errors, run_engine


def gptq(weight):
    from vllm.model_executor.layers.quantization.utils.quant_utils import gptq_pack, pack_cols

    (columns, depth), scales = weight["values"].shape, weight["scales"].T
    return {
        "qweight": gptq_pack(weight["values"].T.int() + 8, 4, depth, columns),
        "qzeros": pack_cols(torch.full(scales.shape, 7), 4, *scales.shape),
        "scales": scales,
        "g_idx": torch.arange(depth, dtype=torch.int32) // 128,
    }


def awq(weight):
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack

    values, zeros = (weight[name].T.int() + 8 for name in ("values", "zero_points"))
    return {
        "qweight": awq_pack(values, 4, *values.shape),
        "qzeros": awq_pack(zeros, 4, *zeros.shape),
        "scales": weight["scales"].T,
    }


INT4, FP8 = {"bits": 4, "block": (1, 128)}, {"bits": 8, "float8": True}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "extra_config": {".*\\.gate$": {"bits": 16}}}
CHECKPOINTS = {
    "gptq": (INT4, gptq, {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}),
    "awq": (
        INT4 | {"zero_points": True},
        awq,
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    ),
    "fp8 by block": (
        FP8 | {"block": (128, 128)},
        lambda weight: {"weight": weight["values"], "weight_scale_inv": weight["scales"]},
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "fp8 by tensor": (
        FP8 | {"block": (512, 512)},
        lambda weight: {"weight": weight["values"], "weight_scale": weight["scales"][0, 0]},
        {"quant_method": "fp8", "activation_scheme": "dynamic"},
    ),
    "ModelOpt's fp8": (
        FP8 | {"block": (512, 512)},
        lambda weight: {
            "weight": weight["values"],
            "weight_scale": weight["scales"][0, 0],
            "input_scale": torch.tensor(0.1),
        },
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head", "*.gate"]},
    ),
    "AutoRound": (
        INT4,
        lambda weight: {name: x for name, x in gptq(weight).items() if name != "g_idx"},
        AUTO_ROUND | {"sym": True, "packing_format": "auto_round:auto_gptq"},
    ),
    "AutoRound with zero points": (
        INT4 | {"zero_points": True},
        awq,
        AUTO_ROUND | {"sym": False, "packing_format": "auto_round:auto_awq"},
    ),
}
RARER = ("ModelOpt's fp8", "AutoRound", "AutoRound with zero points")


def write(name, folder, **changes):
    """Returns the dequantised model."""
    options, tensors_of, quantization = CHECKPOINTS[name]
    return write_dense(options, tensors_of, quantization | changes, folder)


def write_dense(options, tensors_of, quantization, folder, layers=2):
    shape = SHAPE | {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": layers}
    config = transformers.GraniteConfig(**shape, **HEADS, attention_multiplier=0.1)
    model = transformers.GraniteForCausalLM(config).eval()
    state = model.state_dict()
    for path, layer in model.named_modules():
        if path.endswith("_proj"):
            weight = quantized_weight(*layer.weight.shape, scale_dtype=torch.float32, **options)
            weight["scales"] /= 2
            layer.weight.data = reference.dequantize(
                *(weight[key] for key in ("values", "scales", "zero_points", "block"))
            ).float()
            del state[f"{path}.weight"]
            state |= {f"{path}.{key}": tensor.contiguous() for key, tensor in tensors_of(weight).items()}
    save_file(state, folder / "model.safetensors")
    config.architectures, config.quantization_config = ["GraniteForCausalLM"], quantization
    config.save_pretrained(folder)
    del config.quantization_config
    return model


@pytest.mark.parametrize("name", slow_among(CHECKPOINTS, *RARER))
def test_it_is_served_compiled_and_fused(name, tmp_path):
    model = write(name, tmp_path)
    result = run_engine(None, tmp_path, dtype="float16")
    assert_logprobs_match(model, result, 0.03)
    assert "9 linear layers" in result.log
    assert result.plain_weights == model.get_input_embeddings().weight.numel()
    assert result.graph.count("linear + norm + silu + gate (packed 768)") == 2
    assert result.graph.count("linear + residual (packed 256)") == 4


def tensors_config(bits, inputs=None, **weights):
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": bits, "type": "int", **weights},
        "input_activations": inputs,
    }
    layout = "int-quantized" if inputs else "pack-quantized"
    ignore = ["lm_head", "re:.*gate$"]
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}, "ignore": ignore}


def packed_tensors(bits):
    def tensors(weight):
        from compressed_tensors.compressors import pack_to_int32

        values, zeros = weight["values"], weight["zero_points"]
        packed = {"weight_packed": pack_to_int32(values, bits), "weight_shape": torch.tensor(values.shape)}
        extra = {} if zeros is None else {"weight_zero_point": pack_to_int32(zeros, bits, packed_dim=0)}
        return packed | extra | {"weight_scale": weight["scales"]}

    return tensors


EXPERTS = {name: CHECKPOINTS[name] for name in CHECKPOINTS} | {
    "fp8 by channel": (
        FP8,
        lambda weight: {"weight": weight["values"], "weight_scale": weight["scales"]},
        tensors_config(
            8, {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}, type="float", strategy="channel"
        )
        | {"format": "float-quantized"},
    ),
    "W4A16": (
        INT4 | {"zero_points": True},
        packed_tensors(4),
        tensors_config(4, strategy="group", group_size=128, symmetric=False),
    ),
    "W8A16": ({"bits": 8}, packed_tensors(8), tensors_config(8, strategy="channel")),
    "W8A8": (
        {"bits": 8},
        lambda weight: {"weight": weight["values"], "weight_scale": weight["scales"]},
        tensors_config(8, {"num_bits": 8, "strategy": "token", "dynamic": True}, strategy="channel"),
    ),
}


def write_experts(options, tensors_of, quantization, folder):
    """Returns the dequantised model. Every expert is chosen, so that rounding cannot change the choice."""
    shape = SHAPE | {"hidden_size": 256, "intermediate_size": 128, "initializer_range": 0.05}
    config = transformers.MixtralConfig(**shape, **HEADS, num_local_experts=3, num_experts_per_tok=3)
    transformers.MixtralForCausalLM(config).save_pretrained(folder / "dequantized")
    plain, state = load_file(folder / "dequantized/model.safetensors"), {}
    for name, tensor in plain.items():
        if ".experts." not in name and "_proj" not in name:
            state[name] = tensor
            continue
        weight = quantized_weight(*tensor.shape, scale_dtype=torch.float32, **options)
        codes = [weight[key] for key in ("values", "scales", "zero_points", "block")]
        weight["scales"] *= 0.05 / reference.dequantize(*codes).std()
        plain[name] = reference.dequantize(*codes).float()
        state |= {name.removesuffix("weight") + key: value.contiguous() for key, value in tensors_of(weight).items()}
    save_file(state, folder / "model.safetensors")
    save_file(plain, folder / "plain")
    (folder / "plain").replace(folder / "dequantized/model.safetensors")
    config.architectures, config.quantization_config = ["MixtralForCausalLM"], quantization
    config.save_pretrained(folder)
    return transformers.MixtralForCausalLM.from_pretrained(folder / "dequantized")


@pytest.mark.parametrize("name", slow_among(EXPERTS, RARER[-1]))
def test_quantised_experts(name, tmp_path):
    model = write_experts(*EXPERTS[name], tmp_path)
    result = run_engine(None, tmp_path, dtype="float16", enforce_eager=name != "W4A16")
    assert_logprobs_match(model, result, 0.1 if name == "W8A8" else 0.02)
    assert "2 expert layers" in result.log


def test_experts_that_we_lack_are_refused_with_the_way_out(tmp_path):
    inputs = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32, "dynamic": True}
    weights = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    mxfp8 = tensors_config(8, inputs, **weights) | {"format": "mxfp8-quantized", "ignore": []}
    mxfp8["config_groups"]["0"]["targets"] = ["re:.*experts.*"]
    write_experts(*CHECKPOINTS["fp8 by tensor"][:2], mxfp8, tmp_path)
    log = run_engine(None, tmp_path, dtype="bfloat16").log
    assert "cpu-ops does not serve the quantised experts of model.layers.0" in log
    assert "CPU_OPS_VLLM=off" in log


def test_a_scheme_that_nothing_serves_is_refused_at_load_by_name(tmp_path):
    write("awq", tmp_path, group_size=16)
    assert (
        "cpu-ops does not serve groups of 16 weights (it takes multiples of 32)"
        in run_engine(None, tmp_path, dtype="float16").log
    )


def test_a_float8_cache_with_the_checkpoints_scales(tmp_path):
    """The scales are such that keys and values would lose all of their bits with none."""
    model = write("fp8 by tensor", tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    for i in range(2):
        prefix = f"model.layers.{i}.self_attn"
        for small, large in (("k", "q"), ("v", "o")):
            state[f"{prefix}.{small}_proj.weight_scale"] /= 4096
            state[f"{prefix}.{large}_proj.weight_scale"] *= 4096
            state[f"{prefix}.{small}_scale"] = torch.tensor(0.02 / 4096)
    save_file(state, tmp_path / "scaled.safetensors")
    (tmp_path / "scaled.safetensors").replace(tmp_path / "model.safetensors")
    errors = logprob_errors(model, run_engine(None, tmp_path, dtype="bfloat16", kv_cache_dtype="fp8"))
    assert errors.mean() <= 0.1
