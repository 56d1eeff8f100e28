"""The ops that an exported program calls for quantised weights: `quantized_linear`, `gguf_linear` and `gguf_rows`.

The program holds plain quantised values (codes) and scales, or GGUF blocks. So an op packs them on its first call and
caches the result. Nothing tells of every write to a tensor, such as one under `inference_mode` or through NumPy, so
each call takes a checksum of the operands.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpu_ops._runtime.library import FAKES, define, ops
from cpu_ops._weights.formats.arrays import Scheme


class _Entry(NamedTuple):
    data: Tensor
    # The ISA and the operands' checksums at the time of packing.
    versions: tuple[Any, ...]
    # Once one of these has been freed, another tensor may have its address.
    storages: list[weakref.ref[torch.UntypedStorage]]
    code_count: int


# The weights that were packed from each storage of `values`, oldest first, by their scheme and their operands' views.
_cache: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, _Entry]] = weakref.WeakKeyDictionary()

# Overlapping slices, or one set of codes under many scales, may cache a storage's codes at most this many times.
_MAX_COPIES = 4


def _is_alive(entry: _Entry) -> bool:
    return all(storage() is not None for storage in entry.storages)


def _packed(pack: Any, values: Tensor, others: tuple[Tensor | None, ...], scheme: tuple[Any, ...]) -> Tensor:
    """Returns `pack(values, *others, *scheme)`, from the cache if it can."""
    tensors = [tensor for tensor in (values, *others) if tensor is not None]
    key = (scheme, *((t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors))
    versions = (ops._active_isa(), *map(ops._checksum.default, tensors))
    storage = values.untyped_storage()
    entries = _cache.get(storage, {})
    entry = entries.get(key)
    if entry is not None and entry.versions == versions and _is_alive(entry):
        return entry.data

    data = pack(values, *others, *scheme)
    # A new dictionary is built, since other threads may be reading the old one.
    entries = {other: entry for other, entry in entries.items() if other != key and _is_alive(entry)}
    room = _MAX_COPIES * storage.nbytes() - values.numel()
    while entries and sum(entry.code_count for entry in entries.values()) > room:
        del entries[next(iter(entries))]
    entries[key] = _Entry(data, versions, [weakref.ref(t.untyped_storage()) for t in tensors], values.numel())
    _cache[storage] = entries
    return data


def _result(x: Tensor, values: Tensor, scales: Tensor, zero_points: Tensor | None, *args: Any) -> Tensor:
    return FAKES["linear"](x, values, *args[len(Scheme._fields) :])


@define(
    "quantized_linear",
    "(Tensor x, Tensor values, Tensor scales, Tensor? zero_points, int bits, int group, int activations, "
    "float? input_scale, int input_zero_point, Tensor? bias=None, int activation=0, bool gated=False, "
    "float out_scale=1.0, Tensor? residual=None) -> Tensor",
    _result,
)
def _quantized_linear(x: Tensor, values: Tensor, scales: Tensor, zero_points: Tensor | None, *args: Any) -> Tensor:
    scheme, epilogue = args[: len(Scheme._fields)], args[len(Scheme._fields) :]
    weight = _packed(ops._pack_quantized.default, values, (scales, zero_points), scheme)
    return ops._linear.default(x, weight, values.shape[0], *epilogue)


@define(
    "gguf_linear",
    "(Tensor x, Tensor blocks, Tensor? row_scales, str type_name, int in_features, bool int8_activations, "
    "Tensor? bias=None, int activation=0, bool gated=False, float out_scale=1.0, Tensor? residual=None) -> Tensor",
    lambda x, blocks, *args: FAKES["linear"](x, blocks, *args[4:]),
)
def _gguf_linear(x: Tensor, blocks: Tensor, row_scales: Tensor | None, *args: Any) -> Tensor:
    scheme, epilogue = args[:3], args[3:]
    weight = _packed(ops._pack_gguf.default, blocks, (row_scales,), scheme)
    return ops._linear.default(x, weight, blocks.shape[0], *epilogue)


@define(
    "gguf_rows",
    "(Tensor blocks, str type_name, int in_features, ScalarType dtype) -> Tensor",
    lambda blocks, type_name, in_features, dtype: blocks.new_empty(blocks.shape[0], in_features, dtype=dtype),
)
def _gguf_rows(blocks: Tensor, type_name: str, in_features: int, dtype: torch.dtype) -> Tensor:
    """Dequantises rows of blocks, for an embedding that is tied to a quantised layer."""
    weight = ops._pack_gguf.default(blocks, None, type_name, in_features, True)
    return ops._unpack_rows.default(weight, torch.arange(len(blocks), device="cpu"), in_features, dtype)
