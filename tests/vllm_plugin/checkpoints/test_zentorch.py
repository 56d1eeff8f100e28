"""Which kernel a quantised layer ends up on, with vLLM's own parameters and zentorch kernels."""

import subprocess
import sys

import pytest

import cpu_ops

SCRIPT = """
import os, torch
from unittest import mock
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearLayerConfig
from vllm.model_executor.kernels.linear.int8.base import Int8LinearLayerConfig as Int8
from vllm.scalar_type import scalar_types
import cpu_ops, zentorch
from cpu_ops import _providers
from cpu_ops._testing.samples import quantized_weight
from cpu_ops._vllm_plugin.checkpoints import linear_kernels, zentorch as zen

torch.set_default_dtype(torch.bfloat16)
weight, x = quantized_weight(64, 256, bits=4, block=(1, 128)), torch.randn(3, 256)

def load():
    layer = torch.nn.Module()
    for name, tensor in (("codes", pack_to_int32(weight["values"], 4)), ("scales", weight["scales"])):
        setattr(layer, name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
        vars(getattr(layer, name)).update(output_dim=0, input_dim=1, packed_dim=1)
    config = MPLinearLayerConfig((256, 64), (256, 64), scalar_types.uint4b8, torch.bfloat16, 128, False)
    kernel = linear_kernels.MixedPrecisionKernel(config, "codes", "scales")
    kernel.process_weights_after_loading(layer)
    out = kernel.apply_weights(layer, x)
    ours = {kind: cpu_ops.pack_quantized(**weight, activations=kind) for kind in ("float", "int8")}
    kinds = [kind for kind in ours if torch.equal(out, cpu_ops.linear(x, ours[kind]))]
    return "zentorch" if isinstance(layer.cpu_ops, zen.ZentorchLinear) else kinds

def int8(**config):
    ours = linear_kernels.Int8Kernel(Int8(is_channelwise=True, input_symmetric=True, **config), ["w"] * 5)
    return type(zen.int8_kernel(ours)).__name__

with mock.patch.object(_providers, "for_packing", return_value="native"):
    print("elsewhere", load(), int8(is_static_input_scheme=False))
    with mock.patch.dict(os.environ, VLLM_CPU_INT4_W4A8="1"):
        print("asked", load())
with mock.patch.object(_providers, "for_packing", return_value="zentorch"):
    print("offered", int8(is_static_input_scheme=False), int8(is_static_input_scheme=True))
    print("checked", load() == ("zentorch" if "avx512_bf16" in cpu_ops.available_isas() else ["float"]))
"""


@pytest.mark.skipif("avx2" not in cpu_ops.available_isas(), reason="zentorch needs AVX2")
def test_zentorch_gets_only_what_it_takes_and_gets_right_and_int8_inputs_only_if_asked():
    """Without AVX-512 BF16, the real W4A16 op gives wrong numbers, and must be found out."""
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert [line for line in result.stdout.splitlines() if line[:1].islower()] == [
        "elsewhere ['float'] NoneType",
        "asked ['int8']",
        "offered ZentorchInt8LinearKernel NoneType",
        "checked True",
    ], result.stderr
