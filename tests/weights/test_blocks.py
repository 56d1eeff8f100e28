"""GGUF's types, against the package `gguf`, and quantising to our own."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import cpu_ops
from cpu_ops._ops.pack import pack_blocks
from cpu_ops._testing import reference
from cpu_ops._testing.samples import GGUF_TYPES, ROUNDING_ERRORS, gguf_blocks, quantized_weight
from cpu_ops._weights.formats.blocks import BlockFormat, has_grid

gguf = pytest.importorskip("gguf", reason="the emulated Pythons of `make test-foreign` lack it")

ACTIVATIONS = ["float", "int8_grouped"]


def oracle(blocks, type_name):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[type_name]))


@pytest.mark.parametrize("type_name", GGUF_TYPES)
def test_it_holds_the_oracles_values_in_about_the_files_bytes(isa, type_name):
    blocks = gguf_blocks(80, 768, type_name)
    packed, values = cpu_ops.pack_gguf(blocks, type_name), oracle(blocks, type_name)
    assert (packed.shape, packed.dtype) == ((80, 768), torch.float32)
    assert torch.equal(packed.unpack(), values)
    assert torch.equal(packed.unpack(torch.bfloat16), values.bfloat16())
    assert torch.equal(packed._rows(torch.tensor([79, 0, 1, 0])), values[[79, 0, 1, 0]])
    assert packed.nbytes <= (1.6 if has_grid(type_name) else 1.03) * blocks.nbytes + 128  # With its header.


@pytest.mark.parametrize(("type_name", "largest"), [("MXFP4", 250), ("NVFP4", 255)])
def test_every_scale_byte_means_what_it_does_to_the_oracle(isa, type_name, largest):
    blocks = gguf_blocks(largest + 1, 64, type_name)
    blocks[:, 0] = torch.arange(largest + 1)
    assert torch.equal(cpu_ops.pack_gguf(blocks, type_name).unpack(), oracle(blocks, type_name))


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("type_name", GGUF_TYPES)
def test_linear_is_right_and_has_the_same_bits_in_any_batch(isa, dtype, type_name, activations):
    blocks, x, bias = gguf_blocks(70, 512, type_name), torch.randn(9, 512, dtype=dtype), torch.randn(70, dtype=dtype)
    packed = cpu_ops.pack_gguf(blocks, type_name, activations=activations)
    options = {"activation": "silu", "gated": True}
    out = cpu_ops.linear(x, packed, bias, **options)
    expected = reference.linear(
        reference.round_for_gguf(x, activations, type_name), oracle(blocks, type_name), bias, **options
    )
    assert expected.error(out) <= 1
    for m in (1, 2, 7):
        assert torch.equal(cpu_ops.linear(x[-m:], packed, bias, **options), out[-m:])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("options", [{}, {"block": (1, 64), "zero_points": True}])
def test_arrays_take_grouped_activations(isa, bits, options):
    weight = quantized_weight(40, 300, bits=bits, activations="int8_grouped", **options)
    packed, x = pickle.loads(pickle.dumps(cpu_ops.pack_quantized(**weight))), torch.randn(7, 300)
    x[:, 5] *= 1000  # One scale for the row would round nearly all else to zero.
    assert reference.quantized_linear(x, weight).error(cpu_ops.linear(x, packed)) <= 1


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_row_that_is_not_finite_gives_nan_and_leaves_the_others_alone(isa, bad):
    packed, x = cpu_ops.pack_gguf(gguf_blocks(20, 64, "Q4_0"), "Q4_0", activations="int8_grouped"), torch.randn(4, 64)
    x[2], x[3] = 0, 1e-42
    before = cpu_ops.linear(x, packed)
    x[1, 40] = bad
    after = cpu_ops.linear(x, packed)
    assert after[1].isnan().all()
    assert torch.equal(after[0], before[0])
    assert not after[2:].any()


@pytest.mark.parametrize(("n", "k"), [(0, 256), (5, 0), (0, 0)])
def test_an_empty_weight(n, k):
    for packed in (
        cpu_ops.pack_gguf(gguf_blocks(n, k, "Q4_K"), "Q4_K"),
        cpu_ops.pack_weight(torch.ones(n, k), quantize="int4"),
    ):
        assert torch.equal(cpu_ops.linear(torch.ones(2, k), pickle.loads(pickle.dumps(packed))), torch.zeros(2, n))


class Layer(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return cpu_ops.linear(x, self.weight, activation="relu")


def stored_kinds():
    yield cpu_ops.pack_gguf(gguf_blocks(20, 256, "Q5_K"), "Q5_K", activations="int8_grouped")
    yield pack_blocks(
        gguf_blocks(20, 80, "NVFP4"), "NVFP4", int8_activations=False, in_features=80, row_scales=torch.rand(20)
    )
    yield cpu_ops.pack_gguf(gguf_blocks(20, 256, "IQ1_M"), "IQ1_M")
    for type_name in ROUNDING_ERRORS:
        yield cpu_ops.PackedWeight(*BlockFormat.quantize(torch.randn(20, 70).half(), type_name))


def test_a_pickle_and_an_exported_program_keep_every_bit():
    for packed in stored_kinds():
        x, file = torch.randn(3, packed.shape[1]), io.BytesIO()
        expected, loaded = Layer(packed)(x), pickle.loads(pickle.dumps(packed))
        assert packed.__getstate__()["format"] == {"Q5_K": 3, "NVFP4": 3, "FLAT1": 5}.get(packed._format.type_name, 4)
        assert loaded.dtype == packed.dtype
        assert torch.equal(Layer(loaded)(x), expected)
        program = torch.export.export(Layer(packed), (x,))
        assert "cpu_ops.gguf_linear" in str(program.graph)
        torch.export.save(program, file)
        assert torch.equal(torch.export.load(file).module()(x), expected)


def with_scale(type_name, at, byte):
    blocks = gguf_blocks(3, 256, type_name)
    blocks[2, at] = byte
    return blocks, type_name


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (
            (torch.zeros(2, 66, dtype=torch.uint8), "TQ2_0"),
            {},
            "type_name is 'TQ2_0', but must be one of Q4_0, .*IQ1_M",
        ),
        (with_scale("IQ2_S", 1, 0x7C), {}, "block 0 of row 2 has a scale that is not finite"),
        ((torch.zeros(2, 20, dtype=torch.uint8), "Q4_0"), {}, r"must be \[N, a multiple of 18\] for Q4_0"),
        ((torch.zeros(18, dtype=torch.uint8), "Q4_0"), {}, r"blocks has shape \[18\]"),
        ((torch.zeros(2, 18), "Q4_0"), {}, "blocks is float32, but must be uint8"),
        ((torch.zeros(2, 18, dtype=torch.uint8), "Q4_0"), {"activations": "int8"}, "activations is 'int8', but"),
        (with_scale("Q4_0", 19, 0x7C), {}, "block 1 of row 2 has a scale that is not finite"),
        (with_scale("Q2_K", 83, 0xFE), {}, "block 0 of row 2 has a scale that is not finite"),
        ((torch.zeros(2, 386, dtype=torch.uint8), "INT12"), {}, "INT12, which does not take these activations"),
        ((torch.full((1, 142), 0x3F, dtype=torch.uint8), "ROT4"), {}, "block 0 of row 0 has a scale .* too large"),
        (with_scale("MXFP4", 0, 0xFF), {}, "block 0 of row 2 has a scale that is not finite"),
    ],
)
def test_bad_blocks_are_refused(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        cpu_ops.pack_gguf(*arguments, **options)


def decode_own_blocks(blocks, type_name):
    """The stored format, as docs/internals/layouts.md gives it."""
    if type_name == "ROT6":
        values = oracle(blocks, "Q6_K").double()
    else:
        blocks = blocks.view(len(blocks), -1, {"ROT4": 142, "ROT5": 174, "ROT8": 258, "INT12": 386}[type_name])
        scales = blocks[..., :2].contiguous().view(torch.bfloat16).double()

        def fields(first, end, bits, run):
            runs = blocks[..., first:end].long().unflatten(-1, (-1, 1, run))
            return (runs >> torch.arange(0, 8, bits)[:, None] & (1 << bits) - 1).flatten(2)

        if type_name == "INT12":
            return ((fields(2, 258, 8, 256) + 256 * fields(258, 386, 4, 32) - 2048) * scales).flatten(1)
        if type_name == "ROT8":
            integers = blocks[..., 2:].view(torch.int8)
        else:
            codes = fields(14, 142, 4, 32) + (16 * fields(142, 174, 1, 32) if type_name == "ROT5" else 0)
            multipliers, addends = (x.repeat_interleave(32, -1) for x in (fields(2, 6, 4, 1) + 1, fields(6, 14, 8, 1)))
            integers = multipliers * codes + addends - 128
        values = (integers * scales).flatten(1)
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(64)] for i in range(64)]).double()
    signs = torch.tensor([(-1) ** (0x243F6A8885A308D3 >> i & 1) for i in range(64)])
    return (values.unflatten(1, (-1, 64)) @ hadamard * signs / 8).flatten(1)


@pytest.mark.parametrize("type_name", ROUNDING_ERRORS)
def test_quantising_gives_blocks_in_the_documented_format(isa, dtype, type_name):
    weight = (torch.randn(490, 50) / 50).to(dtype).T
    packed = cpu_ops.PackedWeight(*BlockFormat.quantize(weight, type_name))
    values = decode_own_blocks(packed.__getstate__()["blocks"], type_name)[:, :490]
    assert (packed.shape, packed.dtype) == (weight.shape, dtype)
    torch.testing.assert_close(packed.unpack(torch.float32).double(), values, rtol=0, atol=1e-7)
    assert (values - weight).norm() / weight.float().norm() < ROUNDING_ERRORS[type_name][0]


@pytest.mark.parametrize(("quantize", "bits"), [("int12", 12.13), ("int8", 8.13), ("int4", 4.51)])
def test_the_size_of_a_quantised_weight(quantize, bits):
    assert bits - 0.02 < 8 * cpu_ops.pack_weight(torch.ones(256, 1024), quantize=quantize).nbytes / (256 * 1024) < bits


@pytest.mark.parametrize(("quantize", "error"), [("int12", 0.001), ("int8", 0.01), ("int4", 0.1)])
def test_quantising_rows_that_are_constant_of_one_sign_or_tiny(isa, quantize, error):
    rows = [torch.zeros(96), torch.ones(96), -torch.ones(96), torch.rand(96), -6e4 * torch.rand(96)]
    weight = torch.stack([*rows, 1e-12 * torch.randn(96)])
    errors = (cpu_ops.pack_weight(weight, quantize=quantize).unpack() - weight).double().norm(dim=1)
    assert (errors <= error * weight.double().norm(dim=1)).all()


def test_an_outlier_in_x_costs_int8_less_than_it_does_q8_0(isa):
    weight, x = torch.randn(64, 512), torch.randn(20, 512)
    x[:, 7::64] *= 100
    weight[:, 7::64] /= 100  # As in a trained model.
    blocks = torch.from_numpy(gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType.Q8_0))
    both = cpu_ops.pack_weight(weight, quantize="int8"), cpu_ops.pack_gguf(blocks, "Q8_0", activations="int8_grouped")
    ours, theirs = ((cpu_ops.linear(x, packed) - x @ packed.unpack().T).norm() for packed in both)
    assert ours < 0.7 * theirs


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e30])
def test_no_input_overflows_a_sum_of_int12(isa, rows, size):
    """Each row of x is a multiple of a row of the weight, which is where the product of two norms is reached."""
    signs = torch.randint(2, (512,)) * 2.0 - 1
    weight = torch.stack([torch.ones(512), -torch.ones(512), signs, torch.eye(512)[0], torch.randn(512)])
    packed, x = cpu_ops.pack_weight(weight, quantize="int12"), weight[torch.arange(rows) % 5] * size
    errors = cpu_ops.linear(x, packed).double() - x.double() @ packed.unpack().double().T
    assert (errors.abs() <= 2e-4 * x.double().norm(dim=1)[:, None] * weight.norm(dim=1)).all()


@pytest.mark.parametrize("quantize", ["int12", "int8", "int4"])
def test_our_types_give_nan_for_a_row_that_is_not_finite(isa, quantize):
    packed, x = cpu_ops.pack_weight(torch.randn(20, 300), quantize=quantize), torch.randn(4, 300)
    before = cpu_ops.linear(x, packed)
    x[1, 299], x[2, 0], x[3] = torch.inf, torch.nan, 0
    after = cpu_ops.linear(x, packed)
    assert after[1:3].isnan().all()
    assert torch.equal(after[0], before[0])
    assert not after[3].any()


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (torch.ones(2, 32), {"quantize": "int3"}, "quantize is 'int3', but must be"),
        (torch.ones(2, 32), {"quantize": "int4", "compress": True}, "compress is True, but"),
        (torch.ones(32), {"quantize": "int4"}, "weight has shape"),
        (torch.full((2, 32), torch.nan), {"quantize": "int8"}, "NaN or beyond 65504"),
        (torch.full((2, 32), -1e5), {"quantize": "int4"}, "NaN or beyond 65504"),
    ],
)
def test_what_cannot_be_quantised_is_refused(weight, options, message):
    with pytest.raises(ValueError, match=message):
        cpu_ops.pack_weight(weight, **options)


def test_prepack_gives_more_bits_to_the_layers_that_need_them():
    sizes = {"q_proj": 1024, "down_proj": 1024, "lm_head": 1024, "up_proj": 64, "v_proj": 64}
    module = cpu_ops.prepack(nn.ModuleDict({name: nn.Linear(k, 16) for name, k in sizes.items()}), quantize="int4")
    types = [layer.weight._contents.settle()._format.type_name for layer in module.values()]
    assert types == ["ROT4", "ROT5", "ROT6", "ROT5", "ROT6"]


@torch.no_grad()
def test_a_quantised_module_stays_quantised_when_it_is_copied_read_or_loaded():
    layer, other, x = nn.Linear(1024, 32, bias=False), nn.Linear(1024, 32, bias=False), torch.randn(3, 1024)
    first, second = (cpu_ops.pack_weight(each.weight, quantize="int4") for each in (layer, other))
    cpu_ops.prepack(cpu_ops.prepack(layer), quantize="int4")
    assert torch.equal(layer.state_dict()["weight"], first.unpack())
    for module in (layer, copy.deepcopy(layer), cpu_ops.prepack(layer)):
        assert torch.equal(module(x), cpu_ops.linear(x, first))
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), cpu_ops.linear(x, second))


@pytest.mark.parametrize(
    "read",
    [
        lambda layer: torch.save(layer.state_dict(), io.BytesIO()),
        lambda layer: torch.save(layer, io.BytesIO()),
        lambda layer: layer.weight.numpy(),
        lambda layer: layer.load_state_dict(layer.state_dict()),
        lambda layer: setattr(layer.weight, "data", layer.weight.clone()),
        lambda layer: layer.share_memory(),
    ],
    ids=["save its state", "save it", "hold an array", "load its own state", "assign its own values", "share"],
)
@torch.no_grad()
def test_what_changes_no_value_does_not_quantise_it_again(read):
    layer, x = cpu_ops.prepack(nn.Linear(1024, 32, bias=False), quantize="int4"), torch.randn(3, 1024)
    expected, held = layer(x), read(layer)
    assert torch.equal(layer(x), expected)
    del held
    assert torch.equal(layer(x), expected)


@torch.no_grad()
def test_a_write_to_a_quantised_weight_lands_and_leaves_the_other_rows():
    layer, x = cpu_ops.prepack(nn.Linear(1024, 32, bias=False), quantize="int4"), torch.randn(3, 1024)
    expected, array = layer(x), layer.weight.numpy()
    for row in (3, 4):
        array[row], expected[:, row] = 0, 0
        assert torch.equal(layer(x), expected)


@pytest.mark.parametrize(("exponent", "largest_code"), [(252, 7), (253, 5), (254, 3)])
def test_an_mxfp4_block_whose_weights_would_be_infinite_is_refused(exponent, largest_code):
    blocks = torch.tensor([[exponent, *[0] * 15, largest_code << 4]], dtype=torch.uint8)
    assert cpu_ops.pack_gguf(blocks, "MXFP4").unpack().isfinite().all()
    blocks[0, 0] += 1
    with pytest.raises(ValueError, match="has a scale that is not finite, or is too large"):
        cpu_ops.pack_gguf(blocks, "MXFP4")


@pytest.mark.native
@torch.no_grad()
def test_a_compiled_module_follows_its_weights_type():
    mlp, x = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64)), torch.randn(5, 64)
    compiled = torch.compile(mlp, backend="cpu_ops", fullgraph=True)
    for quantize in ("int12", "int4"):
        cpu_ops.prepack(mlp, quantize=quantize)
        assert torch.equal(compiled(x), mlp(x))
