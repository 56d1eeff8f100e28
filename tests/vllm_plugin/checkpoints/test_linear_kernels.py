"""Single quantised layers, built by vLLM's own classes with no engine."""

import pytest
import torch
from torch import nn

from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.quantization.test_checkpoints import CHECKPOINTS, tensors_config
from tests.vllm_plugin.test_models import configure


def _with_layers(job, folder, *arguments):
    """Calls `job` in the state in which a worker builds its model."""
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment

    from cpu_ops._vllm_plugin import patches

    configure("granite", architectures=["GraniteForCausalLM"]).save_pretrained(folder)
    config = VllmConfig(model_config=ModelConfig(str(folder), dtype="bfloat16", skip_tokenizer_init=True))
    torch.set_default_dtype(torch.bfloat16)
    with set_current_vllm_config(config):
        patches.apply(patches.IN_EVERY_WORKER)
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        return job(*arguments)


def _quantization_config(description):
    from vllm.model_executor.layers.quantization import get_quantization_config

    return get_quantization_config(description["quant_method"]).from_config(description)


def _read_as_mla_does(checkpoint):
    from vllm.model_executor.layers.attention.mla_attention import split_kv_b_proj
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    layer = ColumnParallelLinear(128, 256, bias=False, quant_config=_quantization_config(CHECKPOINTS[checkpoint][2]))
    layer._cpu_skip_gemm_dispatch = True  # MLAAttention's constructor does this, and needs vLLM's CPU build.
    values = torch.randn(256, 128).to(torch.float8_e4m3fn)
    for name, parameter in layer.named_parameters():
        parameter.data.copy_(values if name == "weight" else torch.tensor(0.25))
    layer.quant_method.process_weights_after_loading(layer)
    keys_and_values = torch.cat(split_kv_b_proj(layer, torch.float32, 128, 2, 64, 64), -1)
    return {"read": keys_and_values.flatten(1), "applied": layer(torch.eye(128))[0], "values": values.float()}


@pytest.mark.parametrize("checkpoint", ["fp8 by block", "fp8 by tensor"])
def test_mla_can_still_read_the_weight_of_kv_b_proj(checkpoint, tmp_path):
    result = in_process(_with_layers, _read_as_mla_does, tmp_path, checkpoint)
    assert torch.equal(result.read, result.values.T / 4)
    assert torch.equal(result.applied.float(), result.values.T / 4)


def _rotated_linear():
    """Our kernel takes this layer, but the rotation of its input would need an op of vLLM's own builds."""
    from vllm.model_executor.layers.linear import ReplicatedLinear

    rotation = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}
    description = tensors_config(4, strategy="channel") | {"transform_config": {"config_groups": {"u": rotation}}}
    layer = ReplicatedLinear(128, 128, quant_config=_quantization_config(description), prefix="layer")
    for parameter in layer.parameters(recurse=False):
        parameter.data.fill_(1)
    layer.quant_method.quant_method.process_weights_after_loading(layer)
    return layer


def _embedding_with_another_method():
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    class AnotherMethod(QuantizeMethodBase):
        create_weights = apply = embedding = lambda *args, **kwargs: None

    return VocabParallelEmbedding(128, 128, quant_method=AnotherMethod())


def _check(make_layer):
    from cpu_ops._vllm_plugin.quantization import linear_kernels

    linear_kernels.refuse_unserved_layers(nn.ModuleDict({"layer": make_layer()}))


@pytest.mark.parametrize(
    ("make_layer", "method"),
    [(_rotated_linear, "CompressedTensorsLinearTransformMethod"), (_embedding_with_another_method, "AnotherMethod")],
)
def test_any_layer_that_needs_a_missing_op_is_refused(make_layer, method, tmp_path):
    log = in_process(_with_layers, _check, tmp_path, make_layer).log
    assert f"cpu-ops does not serve {method}, which layer has, by itself" in log
