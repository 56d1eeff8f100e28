"""A copy that quietly ran the target's weights would draft perfectly, and save nothing. Only its outputs show that."""

import pytest
import torch
from torch import nn

import cpu_ops
from cpu_ops._vllm_plugin.layers.linear import Linear
from cpu_ops._vllm_plugin.speculation.four_bits import FourBitCopy


class Layer(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.cpu_ops = Linear(self, weight)

    def forward(self, x, **unused):
        return cpu_ops.linear(x, self.cpu_ops.weights[0], activation="silu")


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@torch.inference_mode()
def test_the_copy_runs_the_targets_code_on_4_bit_weights(compiled):
    torch.manual_seed(0)
    weight, x = torch.randn(64, 256).bfloat16(), torch.randn(3, 256).bfloat16()
    target = Layer(cpu_ops.pack_weight(weight))
    if compiled:
        without_guards = {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe}  # As vLLM compiles.
        target.forward = torch.compile(target.forward, backend="cpu_ops", options=without_guards)
    exact = target(x=x)
    copy = FourBitCopy()
    copy.make(target)
    with torch.compiler.set_stance("fail_on_recompile"), copy:
        rounded = target(x=x)
    assert torch.equal(rounded, Layer(cpu_ops.pack_weight(weight, quantize="int4"))(x))
    assert torch.equal(target(x=x), exact)
