"""LayerNorm, attention that is written as matmuls, and patch embeddings."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cpu_ops
from tests.inductor_lowerings.tools import fused, generated


def layer_norm(dtype=torch.float32, **options):
    norm = nn.LayerNorm(40, dtype=dtype, **options)
    for parameter in norm.parameters():
        parameter.uniform_(0.5, 1.5)
    return norm


@pytest.mark.parametrize("bias", [True, False])
def test_layer_norm_is_a_prologue_if_only_linear_ops_read_it(dtype, bias):
    norm, linear, x = (
        layer_norm(dtype, bias=bias),
        nn.Linear(40, 40, dtype=dtype),
        torch.randn(3, 5, 40, dtype=dtype) + 9,
    )
    assert fused(lambda x: linear(norm(x)), x, dynamic=bias) == "linear + norm + bias (plain)"
    assert fused(lambda x: linear(y := norm(x)) + y, x) == "_layer_norm\nlinear + bias + residual (plain)"


@pytest.mark.parametrize("kind", ["int12", "int8", "int4", "rows"])
def test_layer_norm_is_a_prologue_of_a_quantised_layer(kind, isa):
    x, scale, shift, weight = torch.randn(5, 1100) + 9, torch.rand(1100), torch.randn(1100), torch.randn(33, 1100)
    if kind == "rows":
        packed = cpu_ops.pack_quantized((weight * 20).to(torch.int8), torch.ones(33, 1), bits=8, activations="int8")
    else:
        packed = cpu_ops.pack_weight(weight, quantize=kind)
    norm = {"norm": scale, "norm_bias": shift, "norm_eps": 1e-5, "norm_centers": True}
    expected = cpu_ops.linear(torch.ops.cpu_ops._layer_norm(x, scale, shift, 1e-5), packed)
    assert torch.equal(torch.ops.cpu_ops._linear(x, packed._data, 33, **norm), expected)


def test_other_norms_are_left_alone():
    x = torch.randn(6, 8, 40)
    for norm in (nn.LayerNorm((8, 40)), nn.LayerNorm(40, elementwise_affine=False), nn.GroupNorm(2, 8)):
        assert "_layer_norm" not in fused(norm, x)
    norm = layer_norm()
    assert "_layer_norm" in fused(lambda x: norm(x.transpose(0, 1)).flatten(0, 1), x)


def attend(q, k, v, scores):
    return scores(q @ k.mT).softmax(-1).to(v.dtype) @ v


SCORES = {
    "a bias and a mask": lambda bias, mask: lambda s: s * 0.3 + bias + torch.where(mask, 0, -1e4).to(s.dtype),
    "a bias first": lambda bias, mask: lambda s: (bias + s / 3).float(),
    "a fill": lambda bias, mask: lambda s: (s * 0.3).masked_fill(~mask, -torch.inf),
    "a choice": lambda bias, mask: lambda s: torch.where(mask, s * 0.3 + bias, torch.finfo(s.dtype).min),
    "a scale": lambda bias, mask: lambda s: s * 0.3,
}


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize(("shape", "dtype"), [((2, 4), torch.float32), ((4,), torch.bfloat16)])
def test_attention_that_is_written_out(name, shape, dtype):
    q, (k, v) = torch.randn(*shape, 5, 16, dtype=dtype), torch.randn(2, *shape, 9, 16, dtype=dtype)
    bias, mask = torch.randn(5, 9, 4, dtype=dtype).permute(2, 0, 1), torch.ones(5, 9).tril(2).bool()
    graph = fused(lambda *x: attend(*x, SCORES[name](bias, mask)), q, k, v, dynamic=dtype == torch.bfloat16)
    assert "attention" in graph
    assert not {"bmm", "exp"} & set(graph.split())


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: attend(q, k, v, torch.tanh),
        lambda q, k, v: attend(q, k, v, lambda s: (s + 1).masked_fill(s > 0, -3.0)),
        lambda q, k, v: attend(q, k, v, lambda s: s + s.flip(-1)),
        lambda q, k, v: attend(q, k, v[..., :8], lambda s: s + q[..., :1]),
        lambda q, k, v: (q @ k.mT + q[..., :1]).softmax(-2) @ v,
        lambda q, k, v: ((weights := (q @ k.mT + k[..., :5]).softmax(-1)) @ v, weights),
    ],
)
def test_what_only_looks_like_attention_is_left_alone(function):
    assert "attention" not in fused(function, *torch.randn(3, 2, 4, 5, 16))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_patch_embedding_is_a_linear_op(dynamic):
    for layer, shape in (
        (nn.Conv2d(3, 8, (4, 2), (4, 2)), (2, 3, 13, 6)),
        (nn.Conv1d(3, 8, 5, 5, bias=False), (2, 3, 20)),
    ):
        assert "linear" in fused(layer, torch.randn(shape), dynamic=dynamic)
    for options in ({"stride": 2}, {"padding": 1}, {"groups": 2}, {"dilation": 2}):
        assert fused(nn.Conv2d(4, 8, 4, **{"stride": 4} | options), torch.randn(2, 4, 12, 12)) == "stock: convolution"


def test_they_compile_together():
    patches, norm, bias = nn.Conv2d(3, 40, 4, 4), layer_norm(), torch.randn(2, 6, 6)

    def model(images):
        heads = norm(patches(images).flatten(2).mT).unflatten(2, (2, 20)).transpose(1, 2)
        return F.relu(attend(heads, heads, heads, lambda s: s * 0.1 + bias + bias.mT)), patches(images * 2)

    code = generated(model, torch.randn(2, 3, 8, 13))
    assert all(f"cpu_ops._{name}_out" in code for name in ("linear", "layer_norm", "attention"))
    assert "extern_kernels." not in code
