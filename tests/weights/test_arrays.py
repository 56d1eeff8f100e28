import copy
import io
import pickle
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cpu_ops
from cpu_ops._ops import quantized_linear
from cpu_ops._ops.attention import FLOAT8_DTYPES
from cpu_ops._ops.linear import ACTIVATIONS
from cpu_ops._runtime.library import FLOAT_DTYPES, use_isa
from cpu_ops._testing import reference
from cpu_ops._testing.samples import FORMATS, PagedBatch, quantized_weight

each_format = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)

INPUTS = [
    {},
    {"activations": "int8"},
    {"activations": "int8_asymmetric"},
    {"activations": "int8", "input_scale": 0.02},
    {"activations": "int8_asymmetric", "input_scale": 0.02, "input_zero_point": -31},
]
schemes = st.just({"bits": 8, "float8": True}) | st.builds(
    lambda inputs, **rest: inputs | rest,
    st.sampled_from(INPUTS),
    bits=st.sampled_from([4, 8]),
    zero_points=st.booleans(),
)


@settings(max_examples=4 * settings.default.max_examples)
@given(
    scheme=schemes,
    block=st.sampled_from([None, (1, 32), (1, 64), (1, 128), (24, 96), (500, 500)]),
    scale_dtype=st.sampled_from(FLOAT_DTYPES),
    rows=st.integers(0, 14),
    half=st.integers(0, 70),
    depth=st.integers(0, 300),
    activation=st.sampled_from(ACTIVATIONS),
    gated=st.booleans(),
)
def test_any_scheme_matches_float64(isa, dtype, scheme, block, scale_dtype, rows, half, depth, activation, gated):
    columns = 2 * half if gated else half
    weight = quantized_weight(columns, depth, block=block, scale_dtype=scale_dtype, **scheme)
    x, bias, residual = (torch.randn(shape, dtype=dtype) for shape in ((rows, depth), (columns,), (rows, half)))
    epilogue = {"bias": bias, "activation": activation, "gated": gated, "out_scale": 0.22, "residual": residual}
    packed = cpu_ops.pack_quantized(**weight)
    assert reference.quantized_linear(x, weight, **epilogue).error(cpu_ops.linear(x, packed, **epilogue)) <= 1
    exact = reference.dequantize(weight["values"], weight["scales"], weight["zero_points"], block)
    assert torch.equal(packed.unpack(torch.float64), exact)
    assert (packed.shape, packed.dtype, packed.unpack().dtype) == ((columns, depth), scale_dtype, scale_dtype)


@each_format
@pytest.mark.native
def test_a_row_is_the_same_in_any_batch_on_any_threads(isa, dtype, options, set_threads):
    weight, x = quantized_weight(300, 4200, **options), torch.randn(200, 4200, dtype=dtype)
    packed = cpu_ops.pack_quantized(**weight)
    whole = cpu_ops.linear(x, packed)
    assert reference.quantized_linear(x, weight).error(whole) <= 1
    for threads, rows in [(1, 1), (3, 2), (2, 4), (7, 5), (2, 16), (3, 97)]:
        set_threads(threads)
        assert torch.equal(cpu_ops.linear(x[-rows:], packed), whole[-rows:])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rows", [1, 6])
def test_integer_sums_are_exact_at_the_extremes(isa, bits, rows):
    limit, depth = 1 << (bits - 1), 4096
    values = torch.tensor([-limit, limit - 1, 1 - limit, 0], dtype=torch.int8)[:, None].repeat(1, depth)
    weight = cpu_ops.pack_quantized(values, torch.ones(4, 1), bits=bits, activations="int8", input_scale=1.0)
    for level in (-128.0, 127.0, -127.0, 0.0):
        x = torch.full((rows, depth), level)
        assert torch.equal(cpu_ops.linear(x, weight), (x.double() @ values.double().T).float())


def test_a_row_of_zeros_gives_zeros_and_one_that_is_not_finite_gives_nan(isa):
    x = torch.randn(4, 40)
    x[0], x[1, 3], x[2, 39] = 0, torch.nan, torch.inf
    for inputs in INPUTS[1:]:
        out = cpu_ops.linear(x, cpu_ops.pack_quantized(**quantized_weight(20, 40, bits=8, **inputs)))
        assert out[0].abs().max() <= (1e-6 if "input_zero_point" in inputs else 0)  # A zero point cancels in floats.
        assert out.isnan().sum(1).tolist() == [0, 20, 20, 0]


def test_every_float8_code_is_exact(isa, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes[codes & 0x7F != 0x7F].view(torch.float8_e4m3fn)[:, None]
    weight = cpu_ops.pack_quantized(values, torch.ones(1, 1), bits=8, block=(254, 1))
    for rows in (1, 9):
        assert torch.equal(
            cpu_ops.linear(torch.ones(rows, 1, dtype=dtype), weight), values.T.to(dtype).expand(rows, -1)
        )


@pytest.mark.parametrize("options", [*FORMATS.values(), {"bits": 4, "block": (1, 32), "zero_points": True}])
def test_packing_takes_at_most_a_twentieth_more_than_a_checkpoint(options):
    weight = quantized_weight(512, 2048, **options)
    integers = weight["values"].numel() + (0 if weight["zero_points"] is None else weight["zero_points"].numel())
    assert cpu_ops.pack_quantized(**weight).nbytes <= 1.05 * (integers * weight["bits"] / 8 + weight["scales"].nbytes)


@each_format
def test_pickles_and_exported_programs_open_on_another_isa(isa, options):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return cpu_ops.linear(x, self.weight, activation="silu", gated=True)

    arguments, x, layer, file = quantized_weight(40, 200, **options), torch.randn(3, 200), Layer(), io.BytesIO()
    with use_isa("portable"):
        layer.weight = cpu_ops.pack_quantized(**arguments)
        pickled = pickle.dumps(copy.deepcopy(layer.weight))
        torch.export.save(torch.export.export(layer, (x,), strict=isa == "portable"), file)
    layer.weight = cpu_ops.pack_quantized(**arguments)
    assert torch.equal(cpu_ops.linear(x, pickle.loads(pickled)), cpu_ops.linear(x, layer.weight))
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert re.findall(r"cpu_ops\.(\w+)", program.code) == ["quantized_linear"]
    assert torch.equal(program(x), layer(x))
    with torch.profiler.profile() as profile:
        program(x)
    assert not [event for event in profile.events() if "pack" in event.name]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "through", [lambda x: x, lambda x: x.data, torch.Tensor.numpy], ids=["itself", "data", "NumPy"]
)
def test_the_exported_ops_see_a_changed_weight(mode, through):
    with mode():
        values, scales, x = torch.ones(3, 4, dtype=torch.int8), torch.ones(3, 1), torch.ones(4)
        for alias, expected in zip(map(through, (values, scales, values)), (8, 16, 32), strict=True):
            alias *= 2
            out = torch.ops.cpu_ops.quantized_linear(x, values, scales, None, 8, 4, 0, None, 0)
            assert out.tolist() == [expected] * 3
        blocks = torch.tensor([[0, 0x3C, *[0] * 32]], dtype=torch.uint8)  # Q8_0, with a scale of 1.
        for expected in (1, 2):
            through(blocks)[0, 2] += 1
            assert torch.ops.cpu_ops.gguf_linear(x, blocks, None, "Q8_0", 4, False).item() == expected


def test_the_checksum_follows_every_byte_and_its_place():
    data, checksum = torch.randint(0, 256, (3 * 65536 + 77,), dtype=torch.uint8), torch.ops.cpu_ops._checksum
    variants = [data, data.roll(8), data.roll(64), torch.cat([data[65536:131072], data[:65536], data[131072:]])]
    variants += [data.index_put((torch.tensor(i),), data[i] ^ 128) for i in (0, 7, 63, 65535, 65536, -14, -1)]
    assert len({checksum(x) for x in variants}) == len(variants)
    assert checksum(data[::2]) == checksum(data[::2].contiguous())


def packings(*calls):
    with torch.profiler.profile() as profile:
        for values, scales in calls:
            out = torch.ops.cpu_ops.quantized_linear(torch.ones(4), values, scales, None, 8, 4, 0, None, 0)
            assert torch.equal(out, (values * scales).sum(1))
    return [event.name for event in profile.events()].count("cpu_ops::_pack_quantized")


def test_the_exported_op_packs_each_view_of_a_storage_once():
    values, scales = torch.randint(-9, 9, (8, 4), dtype=torch.int8), torch.arange(8.0)[:, None]
    halves = list(zip(values.chunk(2), scales.chunk(2), strict=True))
    assert packings(*halves * 3) == 2
    assert packings(*[(values, scales), (values, scales + 1)] * 3) == 2
    assert packings(*halves) == 0


def test_the_exported_op_keeps_a_bounded_number_of_packings_and_none_of_freed_scales():
    values, scales = torch.ones(8, 4, dtype=torch.int8), [torch.full((8, 1), float(i)) for i in range(9)]
    assert packings(*((values, each) for each in scales)) == 9
    assert len(quantized_linear._cache[values.untyped_storage()]) == 4
    scales.clear()
    for i in range(20):  # These take the addresses of freed ones.
        assert packings((values, torch.full((8, 1), 10.0 + i))) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": torch.ones(4, 64)}, "values is float32, but must be int8 or float8_e4m3fn"),
        ({"values": torch.full((4, 64), 8, dtype=torch.int8)}, "values[0, 0] is 8, but 4 bits hold -8 to 7"),
        ({"values": torch.full((4, 64), torch.nan).to(torch.float8_e4m3fn), "bits": 8}, "values[0, 0] is NaN"),
        ({"values": torch.ones(4, 64).to(torch.float8_e4m3fn)}, "bits is 4, but must be 8"),
        ({"bits": 3}, "bits is 3, but must be 4 or 8"),
        ({"scales": torch.ones(4)}, "scales has shape [4], but must be [4, 1] for blocks of (1, 64)"),
        ({"scales": torch.ones(4, 1).double()}, "scales is float64"),
        (
            {"scales": torch.ones(4, 4), "block": (1, 16)},
            "block is 16 deep, but must span all 64 of K or be a multiple",
        ),
        ({"block": (0, 64)}, "must be two positive sizes"),
        ({"zero_points": torch.full((4, 1), -9)}, "zero_points[0, 0] is -9"),
        ({"zero_points": torch.full((4, 1), 200)}, "must hold integers from -128 to 127"),
        ({"activations": "int4"}, "activations is 'int4', but must be one of"),
        ({"input_scale": 0.1}, "takes int8 activations"),
        ({"activations": "int8", "input_scale": 0.0}, "input_scale is 0, but must be positive"),
        ({"activations": "int8", "input_scale": 1.0, "input_zero_point": 3}, "input_zero_point is 3"),
    ],
)
def test_bad_input_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        cpu_ops.pack_quantized(
            **{"values": torch.ones(4, 64, dtype=torch.int8), "scales": torch.ones(4, 1), "bits": 4} | change
        )


@pytest.mark.parametrize("float8", FLOAT8_DTYPES)
class TestFloat8Cache:
    @pytest.mark.parametrize("head_size", [7, 64, 100])
    def test_attention_matches_float64_on_the_rounded_cache(self, isa, dtype, float8, head_size):
        batch = PagedBatch([(1, 600), (19, 40)], 6, 2, head_size, dtype, 32, float8)
        out = batch.run(sliding_window=550)
        assert batch.expected(sliding_window=550).error(out) <= 1
        batch.cache.zero_()
        batch.write()
        assert torch.equal(batch.run(sliding_window=550), out)

    def test_every_float16_is_rounded_as_torch_does_and_saturates(self, isa, float8):
        value = torch.arange(65536).to(torch.int16).view(torch.float16).nan_to_num(0).view(1, 128, 512)
        cache, one = cpu_ops.allocate_kv_cache(1, 16, 128, 512, float8), torch.tensor([1])
        cpu_ops.write_kv_cache(torch.zeros_like(value), value, cache, one - 1)
        out = cpu_ops.paged_attention(torch.zeros_like(value), cache, one[None] - 1, torch.tensor([0, 1]), one)
        assert torch.equal(out, value.clamp(-torch.finfo(float8).max, torch.finfo(float8).max).to(float8).half())


@pytest.mark.parametrize("float8", FLOAT8_DTYPES)
@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_a_nan_in_a_float8_cache_stays_nan(isa, float8, nan):
    zeros, values, one = torch.zeros(1, 1, 64), torch.ones(1, 1, 64), torch.tensor([1])
    values[0, 0, 5] = nan
    cache = cpu_ops.allocate_kv_cache(1, 16, 1, 64, float8)
    for key, value, expected in ((zeros, values, values.isnan()), (values, zeros, zeros == 0)):
        cpu_ops.write_kv_cache(key, value, cache, one - 1)
        out = cpu_ops.paged_attention(zeros + 1, cache, one[None] - 1, torch.tensor([0, 1]), one)
        assert torch.equal(out.isnan(), expected)


def test_only_a_float8_cache_takes_a_scale():
    with pytest.raises(ValueError, match="k_scale is 2, but only a float8 kv_cache takes a scale"):
        PagedBatch([(1, 5)], 2, 2, 8, torch.float32).run(k_scale=2.0)
