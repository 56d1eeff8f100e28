"""GGUF's types, against the package `gguf`, and quantising to them."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import cpu_ops
from cpu_ops._ops.pack import pack_blocks
from cpu_ops._testing import reference
from cpu_ops._testing.samples import GGUF_TYPES, gguf_blocks, quantized_weight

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
    assert packed.nbytes <= 1.03 * blocks.nbytes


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
    expected = reference.linear(reference.round_inputs(x, activations), oracle(blocks, type_name), bias, **options)
    assert expected.error(out) <= 1
    for m in (1, 2, 7):
        assert torch.equal(cpu_ops.linear(x[-m:], packed, bias, **options), out[-m:])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("options", [{}, {"block": (1, 64), "zero_points": True}])
def test_the_older_formats_take_grouped_activations(isa, bits, options):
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
    yield cpu_ops.pack_weight(torch.randn(20, 70).half(), quantize="int4")


def test_a_pickle_and_an_exported_program_keep_every_bit():
    for packed in stored_kinds():
        x, file = torch.randn(3, packed.shape[1]), io.BytesIO()
        expected, loaded = Layer(packed)(x), pickle.loads(pickle.dumps(packed))
        assert packed.__getstate__()["format"] == 3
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
        ((torch.zeros(2, 66, dtype=torch.uint8), "IQ2_XXS"), {}, "type_name is 'IQ2_XXS', but must be one of Q4_0, "),
        ((torch.zeros(2, 20, dtype=torch.uint8), "Q4_0"), {}, r"must be \[N, a multiple of 18\] for Q4_0"),
        ((torch.zeros(18, dtype=torch.uint8), "Q4_0"), {}, r"blocks has shape \[18\]"),
        ((torch.zeros(2, 18), "Q4_0"), {}, "blocks is float32, but must be uint8"),
        ((torch.zeros(2, 18, dtype=torch.uint8), "Q4_0"), {"activations": "int8"}, "activations is 'int8', but"),
        (with_scale("Q4_0", 19, 0x7C), {}, "block 1 of row 2 has a scale that is not finite"),
        (with_scale("Q2_K", 83, 0xFE), {}, "block 0 of row 2 has a scale that is not finite"),
        (with_scale("MXFP4", 0, 0xFF), {}, "block 0 of row 2 has a scale that is not finite"),
    ],
)
def test_bad_blocks_are_refused(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        cpu_ops.pack_gguf(*arguments, **options)


@pytest.mark.parametrize(("quantize", "type_name", "error"), [("int4", "Q4_K", 0.071), ("int8", "Q8_0", 0.0055)])
def test_quantising_gives_blocks_that_the_oracle_reads(isa, dtype, quantize, type_name, error):
    weight = (torch.randn(512, 100) / 50).to(dtype).T
    packed = cpu_ops.pack_weight(weight, quantize=quantize)
    values = oracle(packed.__getstate__()["blocks"], type_name)
    assert (packed.shape, packed.dtype) == (weight.shape, dtype)
    assert torch.equal(packed.unpack(torch.float32), values)
    assert (values - weight).norm() / weight.float().norm() < error


@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_quantising_rows_that_are_constant_or_of_one_sign(isa, quantize):
    weight = torch.stack([torch.zeros(96), torch.ones(96), -torch.ones(96), torch.rand(96), -6e4 * torch.rand(96)])
    errors = (cpu_ops.pack_weight(weight, quantize=quantize).unpack() - weight).abs().amax(1)
    assert (errors <= weight.abs().amax(1) * torch.tensor([0, 0.01, 0.01, 0.07, 0.07])).all()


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
    assert types == ["Q4_K", "Q5_K", "Q6_K", "Q5_K", "Q6_K"]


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
    for quantize in ("int8", "int4"):
        cpu_ops.prepack(mlp, quantize=quantize)
        assert torch.equal(compiled(x), mlp(x))
