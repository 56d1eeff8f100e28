"""Single quantised layers, built by vLLM's own classes with no engine."""

import pytest
import torch
from torch import nn

from tests.vllm_plugin.checkpoints.test_checkpoints import tensors_config
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import configure


def _with_layers(job, folder, *arguments):
    """Calls `job` in the state in which a worker builds its model."""
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment

    from cpu_ops._vllm_plugin.worker import patching

    configure("granite", architectures=["GraniteForCausalLM"]).save_pretrained(folder)
    config = VllmConfig(model_config=ModelConfig(str(folder), dtype="bfloat16", skip_tokenizer_init=True))
    torch.set_default_dtype(torch.bfloat16)
    with set_current_vllm_config(config):
        patching.apply(config)
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        return job(*arguments)


def _quantization_config(description):
    from vllm.model_executor.layers.quantization import get_quantization_config

    return get_quantization_config(description["quant_method"]).from_config(description)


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
    from cpu_ops._vllm_plugin.checkpoints import linear_kernels

    linear_kernels.refuse_unserved_layers(nn.ModuleDict({"layer": make_layer()}))


@pytest.mark.parametrize(
    ("make_layer", "method"),
    [(_rotated_linear, "CompressedTensorsLinearTransformMethod"), (_embedding_with_another_method, "AnotherMethod")],
)
def test_any_layer_that_needs_a_missing_op_is_refused(make_layer, method, tmp_path):
    log = in_process(_with_layers, _check, tmp_path, make_layer).log
    assert f"cpu-ops does not serve {method}, which layer has;" in log
