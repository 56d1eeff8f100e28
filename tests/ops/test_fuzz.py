"""Good calls with some arguments spoiled. Each must be served or refused by name, and never crash."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cpu_ops
from cpu_ops._runtime.library import ops
from cpu_ops._testing.samples import PagedBatch, gguf_blocks, quantized_weight
from tests.ops import test_moe

INTEGERS = [-(2**63), -(2**31), -2, -1, 0, 1, 3, 17, 2**31 - 1, 2**32, 2**63 - 1]


def good_call(name):
    batch, x = PagedBatch([(3, 40), (1, 17)], 4, 2, 8, torch.float32, 16), torch.randn(3, 64)
    codes, qkv = quantized_weight(32, 64, bits=4, block=(1, 32)), [torch.randn(2, 4, 5, 8) for _ in range(3)]
    plain = torch.randn(64, 512).bfloat16()
    compressed = cpu_ops.pack_weight(plain, compress=True)
    assert compressed.nbytes < plain.nbytes
    return {
        "linear": [x, torch.randn(32, 64), torch.randn(32), 2, True, 0.5, torch.randn(3, 16)],
        "_linear": [x, cpu_ops.pack_quantized(**codes)._data, 32, torch.randn(32), 1],
        "_linear compressed": [torch.randn(3, 512).bfloat16(), compressed._data, 64],
        "_unpack_rows": [compressed._data, torch.tensor([2, 0]), 512, compressed.dtype],
        "_pack_quantized": [codes["values"], codes["scales"], None, 4, 32, 0, None, 0],
        "_linear grouped": [x, cpu_ops.pack_gguf(gguf_blocks(32, 64, "Q5_1"), "Q5_1")._data, 32],
        "_pack_gguf": [gguf_blocks(20, 64, "NVFP4"), torch.rand(20), "NVFP4", 64, True],
        "_quantize_weight": [plain, "Q6_K", True],
        "write_kv_cache": [torch.randn(3, 2, 8), torch.randn(3, 2, 8), batch.cache, torch.tensor([0, -1, 20])],
        "paged_attention": [*batch.arguments(), None, True, 9, None, torch.rand(4), torch.rand(4)],
        "attention": [*qkv, torch.rand(5, 5) > 0.5, False, None, True],
        "_moe": list(test_moe.arguments().values()),
        "_expert_linear": [
            x,
            torch.tensor([[0, 1], [1, -1], [1, 0]]),
            cpu_ops.pack_weight(torch.randn(32, 64))._data,
            None,
            2,
            16,
        ],
        "_flatten_gguf": [gguf_blocks(3, 256, "IQ1_S"), torch.zeros(2048, 8, dtype=torch.uint8), "IQ1_S"],
        "_save_drafts": [torch.zeros(2, 64), x, torch.tensor([0, 2, 3]), torch.tensor([1, 1])],
        "_route": [x, torch.rand(64), 5, True, 8, 3, True, 2.5],
        "_top_k": [x, 5],
    }[name]


def with_an_element_changed(tensor, data):
    """In a packed weight that is a byte of the header, or any other, such as one in a table of compression."""
    flat = tensor.flatten().clone()
    if len(flat) > 0 and not tensor.is_floating_point():
        value = torch.tensor(data.draw(st.sampled_from(INTEGERS)))
        flat[data.draw(st.integers(0, min(len(flat), 80) - 1) | st.integers(0, len(flat) - 1))] = value.to(tensor.dtype)
    return flat.view(tensor.shape)


def spoiled(value, data):
    if type(value) is int:
        return data.draw(st.sampled_from(INTEGERS))
    if not isinstance(value, torch.Tensor) or value.dim() == 0:
        return value
    axis = data.draw(st.integers(0, value.dim() - 1))
    ways = [
        lambda: with_an_element_changed(value, data),
        lambda: value.narrow(axis, 0, data.draw(st.integers(0, value.shape[axis]))),
        lambda: torch.cat([value, value], axis),
        lambda: torch.stack([value, value], -1)[..., 0],
        lambda: value.transpose(0, axis),
        lambda: value.sum(axis, dtype=value.dtype),
        lambda: value.sum(axis, keepdim=True, dtype=value.dtype).expand_as(value),
        lambda: value.unsqueeze(axis),
        lambda: value.to(
            data.draw(st.sampled_from([torch.float16, torch.float64, torch.int64, torch.uint8, torch.bool]))
        ),
    ]
    return ways[data.draw(st.integers(0, len(ways) - 1))]()


@pytest.mark.native
@pytest.mark.parametrize(
    "name",
    [
        "linear",
        "_linear",
        "_linear compressed",
        "_unpack_rows",
        "_pack_quantized",
        "_linear grouped",
        "_pack_gguf",
        "_quantize_weight",
        "write_kv_cache",
        "paged_attention",
        "attention",
        "_moe",
        "_expert_linear",
        "_flatten_gguf",
        "_save_drafts",
        "_route",
        "_top_k",
    ],
)
@settings(max_examples=300)
@given(data=st.data())
def test_a_spoiled_call_is_served_or_refused_by_name(name, data):
    op, arguments, refusal = getattr(ops, name.split()[0]), good_call(name), None
    op(*arguments)
    for i in data.draw(st.lists(st.integers(0, len(arguments) - 1), min_size=1, max_size=2)):
        arguments[i] = spoiled(arguments[i], data)
    try:
        op(*arguments)
    except (ValueError, RuntimeError) as error:
        refusal = str(error)
    assert refusal is None or refusal.startswith("cpu_ops.")
