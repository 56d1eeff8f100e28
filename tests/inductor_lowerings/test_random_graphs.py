"""Random small graphs round each pattern give eager mode's values and strides."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config

import cpu_ops
from tests.inductor_lowerings.tools import assert_close, fused

B, L, D = 2, 6, 16


def rms(x, eps=1e-5):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def heads(x):
    return x.view(B, L, 2, D // 2).transpose(1, 2)


def attend(m, y, **options):
    return F.scaled_dot_product_attention(*(heads(layer(y)) for layer in (m.a, m.b, m.c)), **options)


# Each step takes the model and a tensor [B, L, D], and returns another. Some are patterns, and some are near misses.
BEFORE = [
    lambda m, y: y,
    lambda m, y: y * rms(y) * m.vector,
    lambda m, y: m.vector * (rms(y) * y),
    lambda m, y: y * (rms(y) * 2.0),
    lambda m, y: y * rms(y) * 2,
    lambda m, y: y * rms(y) * y.shape[1],
    lambda m, y: y * rms(y, 1) * m.vector,
    lambda m, y: y * rms(y, m.vector.abs()) * m.vector,
    lambda m, y: y * rms(m.other) * m.vector,
    lambda m, y: m.vector * rms(y) * m.vector,
    lambda m, y: y * rms(y) * m.vector[:1],
    lambda m, y: y.transpose(0, 1).contiguous().transpose(0, 1),
    lambda m, y: torch.cat((-y[..., D // 2 :], y[..., : D // 2]), -1),
]
CORES = [
    lambda m, y: m.a(y),
    lambda m, y: m.b(y),
    lambda m, y: y @ m.a.weight,
    lambda m, y: m.a(y.reshape(-1, D)).view(B, L, D),
    lambda m, y: torch.addmm(m.other.reshape(-1, D), y.reshape(-1, D), m.b.weight).view(B, L, D),
    lambda m, y: F.silu(m.a(y)) * m.b(y),
    lambda m, y: m.a(y) - m.b(y),
    lambda m, y: F.gelu((z := m.wide(y))[..., :D]) * z[..., D:],
    lambda m, y: F.silu((z := m.wide(y).chunk(2, -1))[1]) * z[0],
    lambda m, y: m.wide(y)[..., D:],
    lambda m, y: attend(m, y, is_causal=True).transpose(1, 2).reshape(B, L, D),
    lambda m, y: attend(m, y, attn_mask=m.other[0, :, :L] > 0).reshape(B, L, D),
    lambda m, y: F.scaled_dot_product_attention(*[y.reshape(1, B, L, D)] * 3)[0],
    lambda m, y: F.scaled_dot_product_attention(*[m.transposed[None] + y] * 3)[0],
]
AFTER = [
    lambda m, y: y,
    lambda m, y: y + m.vector,
    lambda m, y: y + 1,
    lambda m, y: y + y.shape[0],
    lambda m, y: F.relu(y),
    lambda m, y: F.silu(y),
    lambda m, y: y * torch.sigmoid(2 * y),
    lambda m, y: y * 0.5,
    lambda m, y: y / 3,
    lambda m, y: y * y.shape[1],
    lambda m, y: y * m.vector[0],
    lambda m, y: y + m.other,
    lambda m, y: m.transposed + y,
    lambda m, y: y + m.other[:1],
    lambda m, y: m.other * torch.add(*torch.var_mean(y)),
]
ENDS = [
    lambda m, y: y,
    lambda m, y: (y, y.transpose(0, 2)),
    lambda m, y: (m.c(y), m.wide(y)),
    lambda m, y: (m.c(y)[:, 1:], m.wide(y).sum()),
    lambda m, y: y.as_strided((5, 7), (11, 3)),
    lambda m, y: (y * 2).as_strided((5, 7), (11, 3)),
    lambda m, y: (m.c(y).as_strided((5, 7), (11, 3), 2) + 1, m.wide(y) + 1),
    lambda m, y: attend(m, y),
    lambda m, y: attend(m, y).as_strided((5, 7), (11, 3)),
]


class Graph(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.a, self.b, self.c, self.wide = (
            nn.Linear(D, D),
            nn.Linear(D, D, False),
            nn.Linear(D, D),
            nn.Linear(D, 2 * D),
        )
        self.vector, self.other = nn.Buffer(torch.rand(D) + 0.5), nn.Buffer(torch.randn(B, L, D))
        self.transposed = nn.Buffer(torch.randn(L, B, D).transpose(0, 1))

    def forward(self, y):
        for step in self.steps:
            y = step(self, y)
        return y


def draw(seed):
    """The seeds from 0 go through every list in turn, so that a few of them cover each step."""
    rng = random.Random(seed)
    steps = [BEFORE[seed % len(BEFORE)], CORES[seed % len(CORES)], AFTER[seed % len(AFTER)]]
    return Graph([*steps, *rng.choices(AFTER, k=rng.randrange(3)), rng.choice(ENDS)]).eval(), torch.randn(B, L, D)


def layouts(result):
    """The stride of an axis of size 1 means nothing."""
    leaves = torch.utils._pytree.tree_leaves(result)
    return [[stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1] for x in leaves]


def check_compiled(model, x, freezing=False):
    expected = model(x)
    with config.patch(freezing=freezing):
        actual = torch.compile(model, backend="cpu_ops", fullgraph=True)(x)
    assert_close(actual, expected)
    assert layouts(actual) == layouts(expected)
    return actual


@pytest.mark.parametrize("seed", range(45))
def test_the_passes_keep_the_values(seed):
    with config.patch(freezing=seed % 2 == 1):
        fused(*draw(seed), dynamic=seed % 4 == 2)


@pytest.mark.parametrize(
    "seed", [seed if seed < 4 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(30)]
)
def test_generated_code_keeps_the_values_and_strides(seed):
    check_compiled(*draw(seed), freezing=seed % 2 == 0)


@pytest.mark.parametrize("end", ENDS[4:6], ids=["directly", "through a product"])
@pytest.mark.parametrize(
    "step", [CORES[-1], lambda m, y: m.transposed + m.a(y), lambda m, y: BEFORE[-1](m, m.transposed + y)]
)
def test_as_strided_reads_the_elements_that_it_reads_in_eager_mode(step, end):
    fused(Graph([step, end]), torch.randn(B, L, D))


@pytest.mark.parametrize("freezing", [False, True])
def test_attention_on_transposed_inputs_keeps_its_strides(freezing):
    def step(_, x):
        first, second = (F.scaled_dot_product_attention(*[y.transpose(1, 2)] * 3) for y in (x, x.flip(0)))
        return first, second.as_strided((5, 7), (11, 3))

    check_compiled(Graph([step]), torch.randn(2, 6, 4, 16), freezing)


def test_frozen_layers_that_share_an_input_return_dense_results_of_their_own():
    model = Graph([lambda m, x: (m.wide(x), m.a(x), m.b(x).transpose(0, 1))]).eval()
    results = check_compiled(model, torch.randn(B, L, D), freezing=True)
    assert [(x.storage_offset(), x.untyped_storage().nbytes()) for x in results] == [(0, x.nbytes) for x in results]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("step", BEFORE[3:6])
def test_an_operand_of_a_norm_may_be_a_number(step, dynamic):
    graph = fused(Graph([step, CORES[1]]), torch.randn(B, L, D), dynamic=dynamic)
    assert graph.splitlines()[1:] == ["linear (plain)"]


def test_a_layer_may_feed_only_a_reduction_with_two_results():
    assert fused(Graph([CORES[1], AFTER[-1]]), torch.randn(B, L, D)).splitlines()[0] == "linear (plain)"


def test_a_layer_with_no_inputs_may_be_reshaped():
    fused(lambda x, w, b: F.linear(x, w, b).view(-1, 2, 5), torch.ones(6, 0), torch.ones(5, 0), torch.randn(5))


def test_our_own_attention_keeps_the_strides_that_a_later_op_reads():
    def step(_, x):
        return cpu_ops.attention(x, x, x).transpose(1, 2)[:, ::2].as_strided((5, 7), (11, 3))

    check_compiled(Graph([step]), torch.randn(2, 4, 6, 16))


def attend_transposed(x):
    return F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3)


def scattered(y):
    return y.as_strided((5, 7), (11, 3)).clone()


@pytest.mark.parametrize(
    "step",
    [
        lambda _, x: scattered(torch.cond(x.sum() < 1e9, attend_transposed, lambda x: x.transpose(1, 2) + 1, (x,))),
        lambda _, x: torch.cond(x.sum() < 1e9, scattered, lambda y: -scattered(y), (attend_transposed(x),)),
    ],
    ids=["out of a branch", "into a branch"],
)
def test_strides_are_kept_across_a_subgraph(step):
    check_compiled(Graph([step]), torch.randn(2, 6, 4, 16))


@torch.library.custom_op("cpu_ops_tests::negate_", mutates_args=["x"])
def negate_(x: torch.Tensor) -> None:
    x.neg_()


def test_a_custom_op_writes_to_the_view_that_it_was_given():
    def step(m, x):
        first, second = m.wide(x), m.a(x)
        negate_(second[:, 1:3])
        return first + 1, second + 1

    check_compiled(Graph([step]).eval(), torch.randn(B, L, D), freezing=True)
