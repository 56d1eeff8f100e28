"""What is fused, and what must not be. `fused` also checks each result against eager."""

import logging
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.distributed._functional_collectives import all_reduce

import cpu_ops
from cpu_ops._ops.moe import moe, pack_experts
from cpu_ops._testing.samples import FORMATS, quantized_weight
from tests.inductor_lowerings.tools import DecoderLayer, fused, generated


@pytest.fixture
def operands():
    """x, weight, bias, and a tensor of the result's shape."""
    return [torch.randn(shape, dtype=torch.bfloat16) / 2 for shape in ((2, 5, 24), (40, 24), (40,), (2, 5, 40))]


def gelu_as_gpt2_writes_it(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def test_a_gelu_that_is_written_with_pi_is_fused_under_dynamic_shapes():
    weight = torch.randn(40, 24)
    graph = fused(lambda x: gelu_as_gpt2_writes_it(F.linear(x, weight)), torch.randn(5, 24), dynamic=True)
    assert graph == "linear + gelu_tanh (plain)"


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (F.relu, "relu"),
        (F.silu, "silu"),
        (lambda x: x * x.sigmoid(), "silu"),
        (F.gelu, "gelu"),
        (lambda x: F.gelu(x, approximate="tanh"), "gelu_tanh"),
        (gelu_as_gpt2_writes_it, "gelu_tanh"),
    ],
)
def test_a_whole_epilogue(activation, name, dtype, operands):
    def layer(x, weight, bias, residual):
        return residual + activation(F.linear(x, weight, bias)) * 0.22

    assert fused(layer, *(x.to(dtype) for x in operands)) == f"linear + bias + {name} + scale + residual (plain)"


@pytest.mark.parametrize(
    ("layer", "graph"),
    [
        (lambda x, w, b, r: r @ w, "linear (plain)"),
        (lambda x, w, b, r: F.linear(x[0, 0], w, b), "linear + bias (plain)"),
        (lambda x, w, b, r: x @ w.T + b, "linear + bias (plain)"),
        (lambda x, w, b, r: F.linear(x[:, 1:4], w, b).relu(), "linear + bias + relu (plain)"),
        (lambda x, w, b, r: torch.addmm(r.view(10, 40), x.view(10, 24), w.T), "linear + residual (plain)"),
        (lambda x, w, b, r: F.linear(x, w) / 8, "linear + scale (plain)"),
        (lambda x, w, b, r: cpu_ops.linear(x, w, b, activation="gelu") + r, "linear + bias + gelu + residual (plain)"),
    ],
)
def test_each_way_to_write_a_linear_layer(layer, graph, operands):
    assert fused(layer, *operands).splitlines()[-1] == graph


@pytest.mark.parametrize(
    "halves", [lambda y: (y[..., :20], y[..., 20:]), lambda y: y.chunk(2, -1), lambda y: y.split([20, 20], 2)]
)
def test_a_merged_gate(halves, operands):
    def layer(x, weight, bias, _):
        gate, up = halves(F.linear(x, weight, bias))
        return up * F.silu(gate)

    assert fused(layer, *operands) == "linear + bias + silu + gate (plain)"


def gate_on_the_second_half(y, r):
    return F.silu(y[..., 20:]) * y[..., :20]


def float32_stream(y, r):
    return y.float() + r.float()


@pytest.mark.parametrize(
    "follow",
    [
        pytest.param(lambda y, r: (F.silu(y), y), id="a second user"),
        pytest.param(lambda y, r: (y + r, y.sum()), id="a second user beside the residual"),
        pytest.param(lambda y, r: ((s := y.sigmoid()) * y, s), id="a step of the activation is used"),
        pytest.param(lambda y, r: y + r[:, :1], id="a broadcast residual"),
        pytest.param(lambda y, r: y + r.expand(3, 2, 5, 40), id="a broadcast result"),
        pytest.param(lambda y, r: y + r.float(), id="mixed dtypes"),
        pytest.param(lambda y, r: y + r[0, 0].half(), id="a bias of another dtype"),
        pytest.param(lambda y, r: torch.add(y, r, alpha=2), id="alpha"),
        pytest.param(lambda y, r: r - y, id="a difference"),
        pytest.param(lambda y, r: y + y, id="itself"),
        pytest.param(lambda y, r: y * (1.702 * y).sigmoid(), id="nearly GELU"),
        pytest.param(lambda y, r: F.silu(y.float()), id="a wider result"),
        pytest.param(lambda y, r: F.silu(y[:, :2]) * y[:, 2:4], id="halves of another axis"),
        gate_on_the_second_half,
        float32_stream,
    ],
)
def test_a_near_miss_does_not_fuse(follow, operands):
    graph = fused(lambda x, weight, _, r: follow(F.linear(x, weight), r), *operands)
    assert [line for line in graph.splitlines() if not line.startswith("stock")] == ["linear (plain)"]


def test_nothing_is_fused_out_of_order(operands):
    def layer(x, weight, bias, residual):
        y = F.linear(x, weight)
        return F.silu(y + residual) * 0.5, F.relu(F.linear(x, weight.flip(0))) + bias

    assert_expected_inline(
        fused(layer, *operands),
        """\
linear + residual (plain)
stock: add div exp mul neg rev
linear + relu (plain)
stock: add""",
    )


def test_a_gate_needs_one_input_and_a_private_partner(operands):
    def layer(x, weight, _, __):
        up = F.linear(x, weight.flip(0))
        return F.silu(F.linear(x, weight)) * up, up, F.silu(F.linear(x, weight)) * F.linear(x.flip(0), weight)

    assert_expected_inline(
        fused(layer, *operands),
        """\
stock: rev
linear (plain)
linear + silu (plain)
stock: mul
linear + silu (plain)
stock: rev
linear (plain)
stock: mul""",
    )


def test_a_residual_is_not_fused_across_an_all_reduce(operands, tmp_path):
    def layer(x, weight, _, residual):
        return all_reduce(F.linear(x, weight), "sum", dist.group.WORLD) + residual

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert fused(layer, *operands) == "linear (plain)\nstock: add all_reduce wait_tensor"
    finally:
        dist.destroy_process_group()


def add_and_norm(x, residual, weight):
    total = x.float() + residual.float()
    normed = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-5)
    return normed.to(x.dtype) * weight, total.to(x.dtype)


def test_a_float32_sum_that_is_rounded_and_normalised(operands):
    def layers(x, weight, norm, residual):
        normed, residual = add_and_norm(F.linear(x, weight), residual, norm)
        return F.linear(normed, weight.T), residual

    assert fused(layers, *operands) == "linear + residual (plain)\nlinear + norm (plain)"


def test_a_norm_that_others_read_stays(operands):
    def layer(x, weight, bias, _):
        normed = F.rms_norm(x, (24,), bias[:24], 1e-5)
        return F.linear(normed, weight), normed

    assert_expected_inline(
        fused(layer, *operands),
        """\
stock: add mean mul pow rsqrt
linear (plain)""",
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_decoder_layer(dtype, dynamic):
    graph = fused(DecoderLayer(scale=0.22).to(dtype), torch.randn(3, 7, 64, dtype=dtype), dynamic=dynamic)
    assert_expected_inline(
        graph,
        """\
linear + norm (plain)
linear + norm + bias (plain)
linear + norm + bias (plain)
attention (4/2 heads, mask None)
linear + scale + residual (plain)
linear + norm + silu + gate (plain, two weights)
linear + scale + residual (plain)""",
    )


def test_quantised_weights_fuse_too_but_share_a_gate_only_with_their_own_kind():
    x, norm = torch.randn(5, 128), torch.rand(128)
    gate, up, other = (
        cpu_ops.pack_quantized(**quantized_weight(128, 128, **FORMATS[name])) for name in ("W4A8", "W4A8", "W8A16")
    )

    def layer(x, up):
        normed = F.rms_norm(x, (128,), norm, 1e-5)
        return x + cpu_ops.linear(F.silu(cpu_ops.linear(normed, gate)) * cpu_ops.linear(normed, up), other)

    assert (
        fused(layer, x, up) == "linear + norm + silu + gate (packed 128, two weights)\nlinear + residual (packed 128)"
    )
    assert_expected_inline(
        fused(layer, x, other),
        """\
linear + norm + silu (packed 128)
linear + norm (packed 128)
stock: mul
linear + residual (packed 128)""",
    )
    torch._dynamo.reset()
    assert generated(layer, x, up, cpp_wrapper=True).count("= cpu_ops_linear(") == 2


def test_a_prepacked_decoder_layer():
    assert_expected_inline(
        fused(cpu_ops.prepack(DecoderLayer()), torch.randn(3, 7, 64)),
        """\
linear + norm (packed 64)
linear + norm + bias (packed 32)
linear + norm + bias (packed 32)
attention (4/2 heads, mask None)
linear + residual (packed 64)
linear + norm + silu + gate (packed 88, two weights)
linear + residual (packed 64)""",
    )


def test_freezing_as_an_option_packs_nothing_since_weights_stay_inputs():
    assert_expected_inline(
        fused(DecoderLayer(), torch.randn(3, 7, 64), freezing=True),
        """\
linear + norm (plain)
linear + norm + bias (plain)
linear + norm + bias (plain)
attention (4/2 heads, mask None)
linear + residual (plain)
linear + norm + silu + gate (plain, two weights)
linear + residual (plain)""",
    )


def test_without_the_pattern_matcher_ops_are_replaced_but_not_fused(operands):
    graph = fused(lambda x, w, b, r: F.linear(x, w, b) + r, *operands, pattern_matcher=False)
    assert graph == "linear + bias (plain)\nstock: add"


@pytest.mark.parametrize(
    ("mask", "kind"), [(torch.ones(5, 9).tril(3).bool(), "bool"), (torch.randn(2, 1, 5, 9), "float32")]
)
def test_attention_takes_a_mask_as_it_was_given(mask, kind):
    query, key = torch.randn(2, 6, 5, 8), torch.randn(2, 2, 9, 8)

    def layer(query, key, mask):
        return F.scaled_dot_product_attention(query, *[key.repeat_interleave(3, 1)] * 2, mask, scale=0.3)

    assert fused(layer, query, key, mask) == f"attention (6/2 heads, mask torch.{kind})"


def test_keys_and_values_may_have_a_symbol_each_for_their_length():
    query, key, value = (torch.randn(1, 2, length, 8) for length in (1, 9, 9))
    for tensor in (key, value):
        torch._dynamo.maybe_mark_dynamic(tensor, 2)
    assert fused(lambda *x: F.scaled_dot_product_attention(*x), query, key, value) == "attention (2/2 heads, mask None)"


def test_heads_that_are_tiled_and_not_repeated_stay_expanded():
    def layer(query, key):
        return F.scaled_dot_product_attention(query, *[key[:, None].expand(2, 3, 2, 9, 8).reshape(2, 6, 9, 8)] * 2)

    assert "6/6 heads" in fused(layer, torch.randn(2, 6, 5, 8), torch.randn(2, 2, 9, 8))


def test_other_dtypes_and_batched_matmuls_are_left_alone():
    x = torch.randn(2, 4, 8, 8, dtype=torch.float64)
    graph = fused(lambda x: (x[0, 0] @ x[0, 1], F.scaled_dot_product_attention(x, x, x), x.float() @ x.float()), x)
    assert graph == "stock: _scaled_dot_product_flash_attention_for_cpu bmm mm select"


def test_the_log_says_what_was_fused_and_why_not(operands, caplog):
    def layer(x, weight, bias, residual):
        return F.relu(F.linear(x, weight, bias)) + residual[:1], x[0].double() @ x[1].double().T

    with caplog.at_level(logging.DEBUG, "inductor_lowerings"):
        fused(layer, *operands)
    assert "graph has 1 linear, 1 bias, 1 relu" in caplog.text
    assert "no residual, since slice_1 has another shape or dtype" in caplog.text
    assert "left to Inductor, since it is in torch.float64" in caplog.text


def rotate_half(x):
    return torch.cat((-x[..., 8:], x[..., :8]), -1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rotation_needs_no_concatenation(dtype, dynamic):
    x = torch.randn(2, 3, 5, 16, dtype=dtype)
    torch._dynamo.mark_static(x, 3)
    assert fused(rotate_half, x, dynamic=dynamic) == "stock: iota mul rev"


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x, y: torch.cat((-x[..., :8], x[..., 8:]), -1),
        lambda x, y: torch.cat((-x[..., 8:], y[..., :8]), -1),
        lambda x, y: torch.cat((-x[..., 6:], x[..., :6]), -1),
        lambda x, y: torch.cat((-x[..., 8:], x[..., :8]), 0),
        lambda x, y: torch.cat((-x[..., 1::2], x[..., ::2]), -1),
    ],
)
def test_what_only_looks_like_a_rotation_stays(near_miss):
    assert fused(near_miss, *torch.randn(2, 3, 16)) == "stock: cat neg"


def test_sines_are_computed_once_for_all_layers():
    def layers(x, angles, weight):
        cos, sin = angles.cos()[None], angles.sin()[None]
        for _ in range(2):
            x = F.linear(x * cos + rotate_half(x) * sin, weight)
        return x

    code = generated(layers, torch.randn(3, 5, 16), torch.randn(5, 16), torch.randn(16, 16))
    kernels = code.split("cpp_pybinding")[1:]
    assert [(".sin()" in kernel, ".cos()" in kernel) for kernel in kernels] == [(True, True), (False, False)]


@pytest.mark.parametrize(
    ("choose", "is_ours"),
    [
        (lambda x: x.topk(2), True),
        (lambda x: x.view(6, 2, 3).topk(1, dim=2).values[..., 0].topk(2, sorted=False), True),
        (lambda x: x.topk(2, largest=False), False),
        (lambda x: [result.T for result in x.topk(2, dim=0)], False),
        (lambda x: x.double().topk(2), False),
    ],
)
def test_a_routers_top_k(choose, is_ours):
    layers = pack_experts(torch.randn(6, 16, 8)), pack_experts(torch.randn(6, 8, 8))

    def layer(x, scores):
        weights, ids = choose(scores)
        return moe(x, ids, weights.float(), *layers, "silu")

    graph = fused(layer, torch.randn(6, 8), torch.randn(6, 6)).split()
    assert ("_top_k" in graph, "topk" in graph) == (is_ours, not is_ours)
    assert "_top_k" not in fused(lambda x: choose(x)[0], torch.randn(6, 6))
