import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cpu_ops
from cpu_ops._ops.moe import activate, moe, pack_experts, route
from cpu_ops._runtime.library import ops
from cpu_ops._testing import reference
from cpu_ops._testing.samples import FORMATS, quantized_weight
from cpu_ops._weights.packed_weight import pack


def layer(experts, columns, depth, dtype, scheme):
    """Returns all experts together, and each one by itself."""
    bias = torch.randn(experts, columns, dtype=dtype)
    if scheme is None:
        values = torch.randn(experts, columns, depth, dtype=dtype) / 4
        return pack_experts(values, bias=bias), [(pack(x), b) for x, b in zip(values, bias, strict=True)]
    each = [quantized_weight(columns, depth, **FORMATS[scheme]) for _ in range(experts)]
    names = ("values", "scales", "zero_points")
    codes = [None if each[0][name] is None else torch.stack([x[name] for x in each]) for name in names]
    options = {name: value for name, value in each[0].items() if name not in names}
    singles = [(cpu_ops.pack_quantized(**x), b) for x, b in zip(each, bias, strict=True)]
    return pack_experts(*codes, bias=bias, **options), singles


@given(
    scheme=st.sampled_from([None, None, "W8A8", "W8A16", "W4A16", "W4A8"]),
    sizes=st.tuples(st.integers(0, 40), st.integers(1, 5), st.integers(1, 3), st.integers(1, 150), st.integers(1, 150)),
    activation=st.sampled_from(["silu", "gelu", "gelu_tanh"]),
)
def test_it_is_the_weighted_sum_of_linear_layers(isa, dtype, scheme, sizes, activation):
    tokens, experts, choices, width, inner = sizes
    gate_up, firsts = layer(experts, 2 * inner, width, dtype, scheme)
    down, seconds = layer(experts, width, inner, dtype, scheme)
    x, weights = torch.randn(tokens, width, dtype=dtype) / 4, torch.rand(tokens, choices)
    ids = torch.randint(-1, experts, (tokens, choices))

    outputs = [
        cpu_ops.linear(cpu_ops.linear(x, *first, activation=activation, gated=True), *second)
        for first, second in zip(firsts, seconds, strict=True)
    ]
    terms = (
        torch.stack([*outputs, torch.zeros_like(x)]).double()[ids, torch.arange(tokens)[:, None]] * weights[..., None]
    )
    error = (moe(x, ids, weights, gate_up, down, activation) - terms.sum(1)).abs()
    assert (error <= terms.sum(1).abs() * torch.finfo(dtype).eps / 2 + terms.abs().sum(1) * 2**-22 + 2**-25).all()


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "clamped_swiglu", "squared_relu"])
def test_the_unfused_activation_is_the_kernels(activation):
    x = torch.randn(50, 1 if activation == "squared_relu" else 2) * 5
    layers = pack_experts(torch.eye(x.shape[1])[None]), pack_experts(torch.ones(1, x.shape[1], 1))
    fused = moe(x, torch.zeros(50, 1).int(), torch.ones(50, 1), *layers, activation)
    torch.testing.assert_close(activate(x, activation), fused[:, :1])


def test_the_clamped_activation(isa):
    gate, up = x = torch.cartesian_prod(torch.linspace(-12, 12, 25), torch.linspace(-9, 9, 19)).T
    layers = pack_experts(torch.eye(2)[None]), pack_experts(torch.ones(1, 2, 1))
    out = moe(x.T, torch.zeros(len(gate), 1).int(), torch.ones(len(gate), 1), *layers, "clamped_swiglu")
    gate = gate.clamp(max=7)
    torch.testing.assert_close(out[:, 0], gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1))


def test_a_token_is_the_same_in_any_batch_on_any_threads(dtype, set_threads):
    layers = layer(3, 80, 72, dtype, None)[0], layer(3, 72, 40, dtype, None)[0]
    batch = torch.randn(900, 72, dtype=dtype), torch.randint(3, (900, 2)), torch.rand(900, 2)  # Three waves.
    whole = moe(*batch, *layers, "silu")
    for threads, part in ((1, slice(899, 900)), (3, slice(5, 22)), (7, slice(0, 900))):
        set_threads(threads)
        assert torch.equal(moe(*(tensor[part] for tensor in batch), *layers, "silu"), whole[part])


@given(rows=st.integers(0, 70), experts=st.integers(0, 130), share=st.floats(0, 1), levels=st.integers(1, 300))
def test_top_k_is_the_start_of_a_stable_sort(rows, experts, share, levels):
    values = torch.cat([torch.tensor([0, -0.0, torch.nan, torch.inf, -torch.inf]), torch.randn(levels)])
    scores, k = values[torch.randint(len(values), (2, rows, experts))], int(share * experts)
    assert torch.equal(ops._top_k(scores, k), scores.sort(descending=True, stable=True).indices[..., :k])


@given(
    size=st.integers(1, 20),
    clusters=st.integers(1, 8),
    shares=st.tuples(st.floats(0, 1), st.floats(0, 1)),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_routing_follows_its_formula(size, clusters, shares, flags):
    torch.manual_seed(size)
    top_clusters = max(1, int(shares[0] * clusters))
    top_k, experts = max(1, int(shares[1] * top_clusters * size)), size * clusters
    options = {
        "uses_sigmoid": flags[0],
        "renormalizes": flags[1],
        "bias": torch.rand(experts) / 4 if flags[2] else None,
    }
    options |= {"clusters": clusters, "top_clusters": top_clusters, "scale": 2.5}
    logits = torch.randn(5, experts + 3)[:, 3:]
    (ids, weights), expected = route(logits, top_k, **options), reference.route(logits, top_k, **options)
    assert torch.equal(ids.long(), expected[0])
    torch.testing.assert_close(weights, expected[1].float())


def test_a_router_gives_valid_ids_whatever_its_logits():
    logits = torch.tensor([[torch.nan] * 6, [-torch.inf] * 6, [torch.inf, 0, 0, torch.nan, 0, 0], [0.0] * 6])
    for uses_sigmoid in (False, True):
        ids = route(logits, 3, uses_sigmoid=uses_sigmoid, clusters=3, top_clusters=2)[0].tolist()
        assert all(len(set(row) & set(range(6))) == 3 for row in ids)
        assert ids[3] == [0, 1, 2]


def arguments():
    gate_up, down = layer(3, 20, 8, torch.float32, None)[0], layer(3, 8, 10, torch.float32, None)[0]
    batch = {"x": torch.randn(2, 8), "ids": torch.tensor([[0, 2], [1, 2]]), "weights": torch.rand(2, 2)}
    layers = {"gate_up": gate_up.weight._data, "down": down.weight._data, "gate_up_bias": None, "down_bias": down.bias}
    return batch | layers | {"experts": 3, "intermediate_size": 10, "activation": 2}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ids": torch.tensor([[0, 2], [3, 2]])}, r"ids\[1, 0\] is 3, but there are 3 experts"),
        ({"experts": 4}, "gate_up holds .96, 8. of float32, but must hold 4 experts"),
        ({"x": torch.randn(2, 8).half()}, "in the dtype of x"),
        ({"weights": torch.rand(2, 3)}, "weights has shape"),
        ({"down_bias": torch.rand(8)}, "down_bias has shape"),
    ],
)
def test_bad_input_is_refused_by_name(change, words):
    with pytest.raises((ValueError, RuntimeError), match=words):
        ops._moe(**arguments() | change)
