"""Files that earlier code saved must still open, with the same values, on every ISA.

Never regenerate these files: their worth is that older code wrote them. For a new stored form, add a new file.
"""

import math
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import cpu_ops

FOLDER = Path(__file__).parent
TOKENS = torch.tensor([[3, 0, 9]])


def pattern(*shape, period):
    """The values that the files hold. They are small multiples of 1/8, so float32 sums of them are exact."""
    return ((torch.arange(math.prod(shape)) * 7 % period - period // 2) / 8).view(shape)


def int4_weight():
    """The dequantised [6, 64] weight, which has groups of 32 and zero points."""
    values = (torch.arange(6 * 64) * 5 % 16 - 8).view(6, 2, 32)
    zero_points, scales = (torch.arange(12) % 5 - 2).view(6, 2, 1), (torch.arange(1, 13) / 16).view(6, 2, 1)
    return ((values - zero_points) * scales).view(6, 64)


def plain_module():
    """The module before `prepack`. Its head is tied to its embedding."""
    module = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 10, bias=False))
    module[0].weight = module[3].weight = nn.Parameter(pattern(10, 8, period=11))
    module[1].weight, module[1].bias = nn.Parameter(pattern(8, 8, period=13)), nn.Parameter(pattern(8, period=5))
    return module


def load_weight(name):
    with torch.serialization.safe_globals([cpu_ops.PackedWeight]):
        return torch.load(FOLDER / name)


def test_a_pickle_of_format_1_opens(isa):
    assert torch.equal(load_weight("packed_weight_1.pt").unpack(), torch.arange(15.0).view(3, 5).bfloat16())


def test_a_pickle_of_format_2_opens(isa):
    packed = load_weight("packed_weight_2.pt")
    assert torch.equal(packed.unpack(), (torch.arange(-8.0, 7).view(3, 5) - 1).half() / 4)
    assert cpu_ops.linear(torch.tensor([0.0, 0, 0, 0, 1.2]), packed).tolist() == [-1.25, 0, 1.25]


def nvfp4_weight():
    """The dequantised [4, 80] weight. Its groups of 16 have the scales 1, 2, 1, 2, 1, and its rows 1/4 to 1."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    scales = torch.tensor([1, 2, 1, 2, 1]).repeat_interleave(16) * torch.arange(1, 5)[:, None] / 4
    return values[torch.arange(4 * 80).view(4, 80) * 5 % 13] * scales


def test_a_pickle_of_format_3_opens(isa):
    packed, x = load_weight("packed_weight_3.pt"), pattern(3, 80, period=9)
    assert torch.equal(packed.unpack(), nvfp4_weight())
    assert torch.equal(cpu_ops.linear(x, packed), x @ nvfp4_weight().T)


def test_a_pickle_of_format_4_opens(isa):
    """It has a weight of each of our own types, and the values that each unpacked to."""
    stored, x = load_weight("packed_weight_4.pt"), pattern(3, 80, period=9)
    assert [packed._format.type_name for packed, _ in stored] == ["ROT4", "ROT5", "ROT6", "ROT8", "INT12"]
    for packed, values in stored:
        assert (values - pattern(2, 80, period=13)).abs().max() < 0.12
        assert torch.equal(packed.unpack(), values)
        torch.testing.assert_close(cpu_ops.linear(x, packed), x @ values.T, rtol=0, atol=0.05)


def test_a_pickle_of_format_5_opens(isa):
    """It has a weight of each flat type, and the values that the package `gguf` gave for the blocks behind it."""
    stored, x = load_weight("packed_weight_5.pt"), pattern(3, 256, period=9)
    assert [packed._format.type_name for packed, _ in stored] == ["FLAT3_S", "FLAT3_XXS", "FLAT2_XXS", "FLAT2", "FLAT1"]
    for packed, values in stored:
        assert torch.equal(packed.unpack(), values)
        torch.testing.assert_close(cpu_ops.linear(x, packed), x @ values.T)


def test_an_exported_program_with_gguf_blocks_runs(isa):
    program, x = torch.export.load(FOLDER / "exported_gguf_program.pt2"), pattern(3, 80, period=9)
    assert torch.equal(program.module()(x), (x @ nvfp4_weight().T).relu())


def test_a_weight_that_was_compressed_opens(isa):
    packed, weight, x = load_weight("float_weight.pt"), pattern(64, 128, period=13), pattern(3, 128, period=9)
    assert (packed.shape, packed.dtype) == ((64, 128), torch.bfloat16)
    assert torch.equal(packed.unpack(), weight.bfloat16())
    assert torch.equal(cpu_ops.linear(x.bfloat16(), packed), (x @ weight.T).bfloat16())


def test_a_weight_with_quantisation_groups_opens(isa):
    packed, x = load_weight("quantized_weight.pt"), pattern(3, 64, period=9)
    assert (packed.shape, packed.dtype) == ((6, 64), torch.float16)
    assert torch.equal(packed.unpack(), int4_weight().half())
    assert torch.equal(cpu_ops.linear(x, packed), x @ int4_weight().T)


@torch.no_grad()
def test_a_prepacked_module_opens_and_can_be_saved_again(isa):
    module, plain = torch.load(FOLDER / "prepacked_module.pt", weights_only=False), plain_module()
    assert module[0].weight is module[3].weight
    assert torch.equal(module(TOKENS), plain(TOKENS))
    assert torch.equal(cpu_ops.prepack(module)(TOKENS), plain(TOKENS))
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("prepacked", [False, True])
@torch.no_grad()
def test_a_state_dict_loads_into_a_plain_or_a_prepacked_module(isa, prepacked):
    module = plain_module()
    for parameter in module.parameters():
        parameter.zero_()
    module = cpu_ops.prepack(module) if prepacked else module
    module.load_state_dict(torch.load(FOLDER / "prepacked_state_dict.pt"))
    assert torch.equal(module(TOKENS), plain_module()(TOKENS))


@torch.no_grad()
def test_an_exported_program_runs(isa):
    """It has a prepacked `nn.Linear`, then a float `PackedWeight`, and then a quantised one."""
    program, x = torch.export.load(FOLDER / "exported_program.pt2"), pattern(3, 8, period=9)
    hidden = (plain_module()[1](x) @ pattern(64, 8, period=11).T).relu()
    assert torch.equal(program.module()(x), hidden @ int4_weight().T / 2)


@torch.no_grad()
def test_a_quantised_prepacked_module_opens_with_the_values_of_its_state_dict(isa):
    module = torch.load(FOLDER / "prepacked_int4_module.pt", weights_only=False)
    weight = torch.load(FOLDER / "prepacked_int4_state_dict.pt")["0.weight"]
    assert 0.01 < (weight - pattern(4, 256, period=13)).abs().max() < 0.03
    assert torch.equal(module[0].weight.clone(), weight)
    torch.testing.assert_close(module(torch.eye(256)), weight.T, rtol=1e-3, atol=0)


@torch.no_grad()
def test_an_optimised_module_opens_and_is_still_quantised(isa):
    module, weight = torch.load(FOLDER / "optimized_int4_module.pt", weights_only=False)
    assert 0.01 < (weight - pattern(4, 256, period=13)).abs().max() < 0.13
    assert torch.equal(module.linear.weight.clone(), weight)
    torch.testing.assert_close(module.linear(torch.eye(256)), weight.T, rtol=1e-3, atol=0.02)
    assert module.attention(*3 * [pattern(3, 8, period=9)])[0].shape == (3, 8)


@pytest.mark.parametrize("name", ["conv1d:transpose_weight", "model:original_forward"])
def test_what_a_pickled_model_of_transformers_names_is_still_there(name):
    """Such a pickle opens only on the Transformers that wrote it, so none is kept here."""
    pytest.importorskip("transformers")
    assert callable(pkgutil.resolve_name(f"cpu_ops._optimize.transformers.{name}"))


@pytest.mark.native
def test_a_quantised_checkpoint_of_format_1_is_served():
    """It is a Phi-3 in cpu_int4. These are the results of the release that saved it."""
    from tests.vllm_plugin.engine import generate, in_engine

    options = {"dtype": "float32", "enforce_eager": True, "env": {"VLLM_CPU_INT4_W4A8": "0"}}
    result = in_engine(generate, FOLDER / "quantized_checkpoint", [[3, 1, 4, 1, 5]], **options)
    tokens, logprobs = zip(*result.steps[0], strict=True)
    assert tokens == (5,) * 6
    assert logprobs == pytest.approx([-1.458732, -1.399943, -1.383412, -1.375401, -1.373650, -1.372653], abs=1e-4)


@pytest.mark.native
def test_a_checkpoint_from_save_sharded_state_is_served():
    """It is a Granite MoE with tied embeddings. These are the results of the engine that saved it."""
    from tests.vllm_plugin.engine import generate, in_engine

    options = {"load_format": "sharded_state", "dtype": "float32", "enforce_eager": True}
    tokens, logprobs = zip(
        *in_engine(generate, FOLDER / "sharded_state", [[3, 1, 4, 1, 5]], **options).steps[0], strict=True
    )
    assert tokens == (20,) * 6
    assert logprobs == pytest.approx([-1.882623, -0.280908, -0.281155, -0.276613, -0.266581, -0.262523], abs=1e-5)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pt*")), ids=lambda path: path.name)
def test_a_file_names_no_source_file(path):
    """torch stores its archives uncompressed, and `torch.export` puts stack traces in them unless they are removed."""
    assert re.findall(rb"[\w/.-]+\.py\b", path.read_bytes()) == []
