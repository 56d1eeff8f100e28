"""Checks of linear layers, in every weight format and with every fusion."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cpu_ops
from cpu_ops._ops.pack import pack_blocks
from cpu_ops._runtime.library import ops, use_isa
from cpu_ops._runtime.linear_args import PLAIN
from cpu_ops._testing import reference
from cpu_ops._testing.reference import exact_error
from cpu_ops._testing.samples import (
    FORMATS,
    GGUF_TYPES,
    ROUNDING_ERRORS,
    compressible_weight,
    gguf_blocks,
    quantized_weight,
)
from cpu_ops._weights.formats.blocks import BlockFormat, has_grid
from cpu_ops._weights.packed_weight import pack

# The up half of a gated weight starts inside a panel. N is nearly whole bands, or padding would rule compression out.
N, K = 250, 603
_LONG_K = 4357  # Several blocks of K.

_QUANTIZED_FORMATS: list[dict[str, Any]] = [
    *FORMATS.values(),
    *({"bits": bits, "zero_points": True, "block": (1, 32)} for bits in (4, 8)),
    *({"bits": bits, "zero_points": True, "activations": "int8_asymmetric"} for bits in (4, 8)),
    *({"bits": bits, "zero_points": bits == 4, "block": (1, 64), "activations": "int8_grouped"} for bits in (4, 8)),
    {"bits": 8, "activations": "int8_asymmetric", "input_scale": 0.03, "input_zero_point": -9},
]


def _random(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=dtype) / 2


def _epilogues(dtype: torch.dtype, n: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields M and the options of `linear`. Each activation comes once, and every second one is gated."""
    for m, activation, gated in zip((1, 2, 5, 8, 70), reference.ACTIVATIONS, itertools.cycle((False, True))):
        bias, residual = _random(dtype, n), _random(dtype, m, n // 2 if gated else n)
        yield m, {"bias": bias, "activation": activation, "gated": gated, "out_scale": 0.5, "residual": residual}


def _batch_invariance(x: Tensor, weight: Tensor | cpu_ops.PackedWeight) -> Iterator[float]:
    """A row must have the same bits in any batch. Trying each M also runs the microkernel of every height."""
    whole = cpu_ops.linear(x, weight)
    for m in range(1, len(x)):
        yield exact_error(cpu_ops.linear(x[-m:], weight), whole[-m:])


def _against_reference(weight: Tensor, form: Tensor | cpu_ops.PackedWeight) -> Iterator[float]:
    n, k = weight.shape
    for m, options in _epilogues(weight.dtype, n):
        x = _random(weight.dtype, m, k)
        yield reference.linear(x, weight, **options).error(cpu_ops.linear(x, form, **options))
    yield from _batch_invariance(_random(weight.dtype, 17, k), form)


def float_weights(dtype: torch.dtype) -> Iterator[float]:
    for weight in (_random(dtype, N, K), _random(dtype, 22, _LONG_K)):
        for form in (weight, weight.T.contiguous().T, pack(weight, compress=False)):
            yield from _against_reference(weight, form)


def compressed_weights(dtype: torch.dtype) -> Iterator[float]:
    for weight in (compressible_weight(N, K), compressible_weight(64, _LONG_K)):
        compressed, x = pack(weight, compress=True), _random(dtype, 7, weight.shape[1])
        # The packer leaves a weight uncompressed if it would not shrink enough, and then nothing would be checked.
        yield 0 if compressed.nbytes < weight.nbytes else torch.inf
        yield exact_error(cpu_ops.linear(x, compressed), cpu_ops.linear(x, weight))
        yield from _against_reference(weight, compressed)


def quantized_weights(dtype: torch.dtype) -> Iterator[float]:
    for scheme, (m, options) in zip(_QUANTIZED_FORMATS, itertools.cycle(_epilogues(dtype, 150))):
        weight, x = quantized_weight(150, K, **scheme), torch.randn(max(m, 13), K, dtype=dtype)
        packed = cpu_ops.pack_quantized(**weight)
        yield reference.quantized_linear(x, weight).error(cpu_ops.linear(x, packed))
        yield reference.quantized_linear(x[:m], weight, **options).error(cpu_ops.linear(x[:m], packed, **options))
        yield from _batch_invariance(x[:13], packed)
        values = reference.dequantize(*(weight[name] for name in ("values", "scales", "zero_points", "block")))
        yield exact_error(packed.unpack(torch.float64), values)


def gguf_weights(dtype: torch.dtype) -> Iterator[float]:
    """The reference is the weight as `portable` dequantises it, which the tests compare with the package `gguf`."""
    for type_name, (m, options) in zip(GGUF_TYPES, itertools.cycle(_epilogues(dtype, 70))):
        blocks, x = gguf_blocks(70, 512, type_name), torch.randn(max(m, 8), 512, dtype=dtype)
        with use_isa("portable"):
            values = cpu_ops.pack_gguf(blocks, type_name).unpack()
        for activations in ("float", "int8_grouped"):
            packed, rounded = (
                cpu_ops.pack_gguf(blocks, type_name, activations=activations),
                reference.round_for_gguf(x, activations, type_name),
            )
            yield reference.linear(rounded[:m], values, **options).error(cpu_ops.linear(x[:m], packed, **options))
            yield from _batch_invariance(x[:8], packed)
            yield exact_error(packed.unpack(), values)
            if not has_grid(type_name):
                yield exact_error(packed._format.export(packed._data)[0], blocks)


def own_types(dtype: torch.dtype) -> Iterator[float]:
    """The bounds are the errors of rounding normally distributed values, with a little to spare."""

    def share(actual: Tensor, exact: Tensor, bound: float) -> float:
        return ((actual - exact).norm() / exact.norm() / bound).nan_to_num(nan=torch.inf).item()

    weight, x = _random(dtype, 70, K), _random(dtype, 40, K)
    for type_name, (of_weight, of_x) in ROUNDING_ERRORS.items():
        packed = cpu_ops.PackedWeight(*BlockFormat.quantize(weight, type_name))
        values, out = packed.unpack(torch.float32).double(), cpu_ops.linear(x, packed)
        yield share(values, weight.double(), of_weight)
        yield share(out, x.double() @ values.T, of_x + torch.finfo(dtype).eps / 3)
        for m in (1, 2, 3, 4, 7, 11):
            yield exact_error(cpu_ops.linear(x[-m:], packed), out[-m:])


class _GateAndUp(NamedTuple):
    """Two weights in one format, as `cpu_ops::_linear` takes them, with the reference for the two stacked."""

    gate: Tensor
    up: Tensor
    out_features: int
    expected: Callable[..., reference.Expected]


def _every_format(dtype: torch.dtype) -> Iterator[_GateAndUp]:
    n = 128  # This is a whole number of bands, and of FP8 blocks.
    both = compressible_weight(2 * n, K).to(dtype)
    expected = functools.partial(reference.linear, weight=both)
    gate, up = both.chunk(2)
    yield _GateAndUp(gate, up, PLAIN, expected)
    for compress in (False, True) if dtype == torch.bfloat16 else (False,):
        yield _GateAndUp(pack(gate, compress=compress)._data, pack(up, compress=compress)._data, n, expected)
    for scheme in FORMATS.values():
        weight = quantized_weight(2 * n, K, **scheme)
        gate, up = (
            cpu_ops.pack_quantized(**weight | {"values": values, "scales": scales})._data
            for values, scales in zip(weight["values"].chunk(2), weight["scales"].chunk(2), strict=True)
        )
        yield _GateAndUp(gate, up, n, functools.partial(reference.quantized_linear, weight=weight))
    for activations in ("float", "int8_grouped"):
        blocks = gguf_blocks(2 * n, K, "Q4_1")
        whole, *halves = (
            pack_blocks(part, "Q4_1", int8_activations=activations != "float", in_features=K)
            for part in (blocks, *blocks.chunk(2))
        )
        expected = functools.partial(_with_rounded_inputs, weight=whole.unpack(), activations=activations)
        yield _GateAndUp(halves[0]._data, halves[1]._data, n, expected)


def _with_rounded_inputs(x: Tensor, weight: Tensor, activations: str, **epilogue: Any) -> reference.Expected:
    return reference.linear(reference.round_for_gguf(x, activations, "Q4_1"), weight, **epilogue)


def separate_up(dtype: torch.dtype) -> Iterator[float]:
    silu = list(reference.ACTIVATIONS).index("silu")
    for layer, m in itertools.product(_every_format(dtype), (1, 19)):
        x, bias = _random(dtype, m, K), _random(dtype, 256)
        gate_bias, up_bias = bias.chunk(2)
        out = ops._linear.default(x, layer.gate, layer.out_features, gate_bias, silu, up=layer.up, up_bias=up_bias)
        yield layer.expected(x, bias=bias, activation="silu", gated=True).error(out)


def fused_norm(dtype: torch.dtype) -> Iterator[float]:
    """Some ISAs and formats round the normalised x. These inputs normalise exactly, so that one reference fits all."""
    # With an epsilon of 1, rows that repeat these triples have a root mean square of exactly 2, 4 and 8.
    triples, rms = torch.tensor([[1, 2, 2], [2, 4, 5], [5, 8, 10]]), torch.tensor([[2], [4], [8]])
    for layer, m in itertools.product(_every_format(dtype), (1, 19)):
        kinds, norm = torch.arange(m) % 3, torch.randint(2, 7, (K,)).to(dtype) / 4
        signs = torch.randint(2, (m, K)) * 2 - 1
        x = (triples[kinds].repeat(1, K // 3)[:, torch.randperm(K)] * signs).to(dtype)
        out = ops._linear.default(x, layer.gate, layer.out_features, norm=norm, norm_eps=1.0)
        both = layer.expected(x / rms[kinds] * norm)
        yield reference.Expected(both.value.chunk(2, dim=1)[0], both.slack.chunk(2, dim=1)[0]).error(out)


def layer_norm(dtype: torch.dtype) -> Iterator[float]:
    """The op of its own, and then the prologue. That may skip the rounding of the normalised x."""
    scale, shift = torch.randn(2, K).to(dtype)
    weight = _random(dtype, N, K)
    data = cpu_ops.pack_weight(weight)._data
    for m in (1, 19):
        x = (torch.randn(m, K) + 3).to(dtype)
        exact = torch.layer_norm(x.double(), (K,), scale.double(), shift.double(), 0.25)
        normed = ops._layer_norm.default(x, scale, shift, 0.25)
        yield reference.Expected(exact, torch.full_like(exact, 2e-5)).error(normed)
        fused = ops._linear.default(x, data, N, norm=scale, norm_bias=shift, norm_eps=0.25, norm_centers=True)
        product, tolerance = exact @ weight.double().T, max(1e-5, torch.finfo(dtype).eps)
        slack = 2 * tolerance * (exact.square() @ weight.double().square().T).sqrt()
        yield reference.Expected(product, slack).error(fused)


def embedding(dtype: torch.dtype) -> Iterator[float]:
    """An embedding that is tied to the LM head looks its rows up in the packed weight."""
    weight, tokens = compressible_weight(N, K).to(dtype), torch.randperm(2 * N) % N
    for compress in (False, True):
        yield exact_error(pack(weight, compress=compress)._rows(tokens), weight[tokens])


def on_another_provider(dtype: torch.dtype) -> Iterator[float]:
    """Another provider may round between the steps of an epilogue, so this bounds only the norm of the error."""
    weight = _random(dtype, 80, 97)
    packed, tolerance = cpu_ops.pack_weight(weight, compress=False), max(1e-4, 4 * torch.finfo(dtype).eps)
    for m, options in _epilogues(dtype, len(weight)):
        x = _random(dtype, m, weight.shape[1])
        exact = reference.linear(x, weight, **options).value
        error = (cpu_ops.linear(x, packed, **options) - exact).norm() / (tolerance * exact.norm())
        yield error.nan_to_num(nan=torch.inf).item()
