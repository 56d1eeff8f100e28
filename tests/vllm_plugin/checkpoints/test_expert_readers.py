"""The layouts of vLLM's MoE methods that no small model of the other tests has."""

from types import SimpleNamespace

import pytest
import torch

from cpu_ops._vllm_plugin.checkpoints.expert_readers import READERS


@pytest.mark.parametrize(("is_gated", "heights"), [(False, [128, 128, 128, 64]), (True, [128, 96, 128, 96])])
def test_each_row_of_fp8_experts_gets_the_scale_of_its_block(is_gated, heights):
    method = SimpleNamespace(weight_block_size=[128, 128], moe=SimpleNamespace(is_act_and_mul=is_gated))
    tensors = {"weight": torch.zeros(3, 448, 256, dtype=torch.float8_e4m3fn), "weight_scale_inv": torch.rand(3, 4, 2)}
    (_, scales), _ = READERS["Fp8MoEMethod"](method, "w13", tensors)
    assert torch.equal(scales, tensors["weight_scale_inv"].repeat_interleave(torch.tensor(heights), 1))
