from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given

import cpu_ops
from cpu_ops._ops.linear import ACTIVATIONS
from cpu_ops._testing import reference
from tests.ops import strategies


def forms(weight):
    spread = weight.new_zeros(2 * len(weight), 3 * weight.shape[1])[::2, ::3].copy_(weight)
    return [cpu_ops.pack_weight(weight), cpu_ops.pack_weight(spread), weight, weight.T.contiguous().T, spread]


@given(strategies.layers)
def test_every_form_of_a_weight_gives_the_same_right_bits(isa, dtype, layer):
    x, weight, options = layer(dtype)
    first, *others = (cpu_ops.linear(x, form, **options) for form in forms(weight))
    assert first.dtype == dtype
    assert reference.linear(x, weight, **options).error(first) <= 1
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.native
def test_a_row_is_the_same_in_any_batch_on_any_threads(isa, dtype, set_threads):
    x, weight = torch.randn(200, 2100, dtype=dtype), torch.randn(300, 2100, dtype=dtype)
    whole = cpu_ops.linear(x, cpu_ops.pack_weight(weight))
    assert reference.linear(x, weight).error(whole) <= 1
    for threads, rows in [(1, 1), (3, 2), (7, 5), (2, 16), (3, 97)]:
        set_threads(threads)
        for form in forms(weight):
            assert torch.equal(cpu_ops.linear(x[-rows:], form), whole[-rows:])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, 1),
        lambda x: x.transpose(1, 2),
        lambda x: x[:, ::2],
        lambda x: x[:, :3],
        lambda x: x[:1, :1].expand(4, 5, -1),
        lambda x: x[..., :1].expand(-1, -1, 12),
    ],
)
def test_operands_may_have_any_strides(view):
    x, residual, weight, bias = (
        view(torch.randn(12, 12, 12)),
        view(torch.randn(12, 12, 12)),
        torch.randn(12, 12),
        torch.randn(24)[::2],
    )
    dense = cpu_ops.linear(x.contiguous(), weight, bias.contiguous(), residual=residual.contiguous())
    assert torch.equal(cpu_ops.linear(x, weight, bias, residual=residual), dense)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_over_the_whole_range(isa, activation):
    x = torch.cat([torch.linspace(-12, 12, 20001), torch.tensor([-1e30, -200, -1e-30, 1e-30, 200, 1e30])])[:, None]
    expected = reference.linear(x, torch.ones(1, 1), activation=activation)
    assert expected.error(cpu_ops.linear(x, torch.ones(1, 1), activation=activation)) <= 1
    assert cpu_ops.linear(torch.tensor([torch.nan]), torch.ones(1, 1), activation=activation).isnan()


def test_float16_sums_may_pass_its_range_on_the_way(isa):
    x, weight = torch.full((1, 64), 6e4).half(), torch.tensor([[100.0] * 32 + [-100.0] * 32]).half()
    assert cpu_ops.linear(x, weight).item() == 0


def test_the_tolerance_rejects_truncation_and_sums_in_bfloat16():
    x, weight = torch.randn(64, 512).bfloat16(), torch.randn(64, 512).bfloat16()
    expected = reference.linear(x, weight)
    truncated = (expected.value.float().view(torch.int32) & -65536).view(torch.float32).bfloat16()
    halves = cpu_ops.linear(x[:, :256], weight[:, :256]) + cpu_ops.linear(x[:, 256:], weight[:, 256:])
    assert expected.error(expected.value.bfloat16()) <= 1 < min(expected.error(truncated), expected.error(halves))


@pytest.mark.native
def test_python_threads_may_call_side_by_side():
    weight, inputs = cpu_ops.pack_weight(torch.randn(500, 500)), [torch.randn(rows, 500) for rows in range(1, 60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: cpu_ops.linear(x, weight), inputs))
    assert all(torch.equal(result, cpu_ops.linear(x, weight)) for x, result in zip(inputs, results, strict=True))
