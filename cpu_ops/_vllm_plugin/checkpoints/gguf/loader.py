"""Fills a model's layers from GGUF files, and packs each layer straight from the mapped file.

vLLM builds the model as if it were not quantised. Its large parameters are never touched, and so take no memory.

Only a model's own code knows which tensors it merges into a layer, and which rows of them go to which rank. So each
matrix is loaded as a stand-in, whose elements are addresses: a tensor's number, a row, and one of as many equal parts
of that row as there are ranks. What arrives in a layer's parameter then says what to read.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models.utils import extract_layer_index

from cpu_ops._ops.moe import Experts, pack_experts
from cpu_ops._ops.pack import pack_blocks
from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin import allocator, dtype_of, logger
from cpu_ops._vllm_plugin.checkpoints.gguf import LOAD_FORMAT, files, folder
from cpu_ops._vllm_plugin.checkpoints.gguf.header import FLOAT_TYPES, StoredTensor
from cpu_ops._vllm_plugin.checkpoints.gguf.sources import Source
from cpu_ops._vllm_plugin.layers import linear, moe
from cpu_ops._vllm_plugin.layers.base import parts_by_weight
from cpu_ops._weights.formats.blocks import block_of, has_grid
from cpu_ops._weights.packed_weight import PackedWeight, pack

# An address is (tensor's number << 40) + (row << 12) + part. Numbers start at 1, since vLLM pads with rows of zeros.
_NUMBER_SHIFT, _ROW_SHIFT = 40, 12


@register_model_loader(LOAD_FORMAT)
class Loader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        """The files were found, and fetched if need be, before the engine started."""

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        index = folder.read_index(Path(model_config.model))
        # An MTP head is in its target's file, but is of another class.
        is_head = model_config.architectures != [index.model_class]
        _Load(index, dtype_of(model_config), is_head).fill(model)
        if not is_head and (
            flattened := sorted({x.type_name for x in index.tensors.values() if has_grid(x.type_name)})
        ):
            logger.info(
                "The types %s are unpacked for speed, so the weights take %.2f GiB, against %.2f GiB in the file",
                ", ".join(flattened),
                sum(weight.nbytes for weight in parts_by_weight(model)) / (1 << 30),
                sum(tensor.size for tensor in index.tensors.values()) / (1 << 30),
            )


class _Load:
    def __init__(self, index: folder.Index, dtype: torch.dtype, is_head: bool) -> None:
        self._index, self._dtype, self._is_head = index, dtype, is_head
        self._sources = index.head_sources if is_head else index.sources
        self._numbered = dict(enumerate(index.tensors.values(), 1))
        self._numbers = {tensor.name: number for number, tensor in self._numbered.items()}
        self._input_swaps = {x.parts[0].tensor: x.input_swap for x in self._sources.values() if x.input_swap}
        self._ranks = get_tensor_model_parallel_world_size()

    def fill(self, model: Any) -> None:
        plain = [module for name, module in model.named_modules() if moe.is_router(name) or name.endswith(".kv_b_proj")]
        tied = [list(filter(linear.is_unquantized, x)) for x in linear.owners_of_weights(model) if x[0] not in plain]
        for module, *_ in tied:
            parts = self._ranks * module.weight.shape[1] // module.input_size
            module.weight.data = torch.zeros(len(module.weight), parts, dtype=torch.int64)

        model.load_weights((name, self._stand_in(source)) for name, source in self._sources.items())

        for modules in tied:
            if (addresses := modules[0].weight.data).any():  # A head is given its target's embedding and LM head later.
                first = self._numbered[int(addresses[0, 0]) >> _NUMBER_SHIFT]
                swap = self._input_swaps.get(first.name)
                linear.attach(modules, *self._pack_addresses(addresses), input_swap=swap and (swap[1], swap[2]))
            modules[0].weight.data = torch.empty(0, 0, dtype=self._dtype)
            allocator.release_free_memory()
        for module in model.modules():
            if "w13_weight" in module._parameters:
                self._load_experts(module)

    def _stand_in(self, source: Source) -> Tensor:
        """What the model loads. Vectors and routers are small, and stand for themselves."""
        tensors = [self._index.tensors[part.tensor] for part in source.parts]
        if source.shape is not None:
            values = source.restore([self._floats(tensor) for tensor in tensors])
            return _finite(values if source.is_float32 else values.to(self._dtype), tensors)
        rows = (
            (self._numbers[tensor.name] << _NUMBER_SHIFT) + (part.of(torch.arange(tensor.shape[0])) << _ROW_SHIFT)
            for part, tensor in zip(source.parts, tensors, strict=True)
        )
        return torch.cat(list(rows))[:, None] + torch.arange(self._ranks)

    def _floats(self, tensor: StoredTensor) -> Tensor:
        if tensor.type_name not in FLOAT_TYPES:
            rows = tensor.data().view(-1, tensor.data().shape[-1])
            return (
                self._pack([tensor], rows, self._row_scales(tensor, len(rows))).unpack(torch.float32).view(tensor.shape)
            )
        return tensor.floats().float()

    def _row_scales(self, tensor: StoredTensor, rows: int) -> Tensor:
        """NVFP4's factors: [rows, 1] for a matrix, or [experts, rows, 1]. Other types have none, and ignore these."""
        name = tensor.name.removesuffix("weight") + "scale"
        stored = self._index.tensors.get(name) if tensor.type_name == "NVFP4" else None
        factors = stored.floats().float().view(*tensor.shape[:-2], 1, 1) if stored else torch.ones(1, 1)
        return factors.expand(*tensor.shape[:-2], rows, 1)

    def _pack_addresses(self, addresses: Tensor) -> Iterator[PackedWeight]:
        """Yields a weight for each run of rows that have one type."""
        padding = int((addresses[:, 0] == 0).sum())
        addresses = addresses[: len(addresses) - padding]
        numbers, counts = (addresses[:, 0] >> _NUMBER_SHIFT).unique_consecutive(return_counts=True)
        runs: list[tuple[list[StoredTensor], list[Tensor]]] = []
        for number, of_tensor in zip(numbers.tolist(), addresses.split(counts.tolist()), strict=True):
            tensor, parts = self._numbered[number], of_tensor[0] % (1 << _ROW_SHIFT)
            swap = self._input_swaps.get(tensor.name)
            data = _columns(tensor, int(parts[0]), len(parts), self._ranks, runs=swap[1] if swap else 1)
            if not runs or runs[-1][0][0].type_name != tensor.type_name:
                runs.append(([], []))
            runs[-1][0].append(tensor)
            runs[-1][1].append(data.index_select(0, of_tensor[:, 0] % (1 << _NUMBER_SHIFT) >> _ROW_SHIFT))
        for tensors, pieces in runs:
            rows = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            scales = torch.cat([self._row_scales(x, len(piece)) for x, piece in zip(tensors, pieces, strict=True)])
            yield self._pack(tensors, *(F.pad(x, (0, 0, 0, padding)) if padding else x for x in (rows, scales)))

    def _pack(self, tensors: list[StoredTensor], rows: Tensor, scales: Tensor) -> PackedWeight:
        """Packs rows of bytes, which come from `tensors`."""
        type_name = tensors[0].type_name
        if type_name in FLOAT_TYPES:
            return pack(_finite(rows.view(FLOAT_TYPES[type_name]).to(self._dtype), tensors))
        try:
            row_scales = scales.flatten().contiguous() if type_name == "NVFP4" else None
            takes_int8 = settings.blocks_take_int8()
            return pack_blocks(rows, type_name, int8_activations=takes_int8, row_scales=row_scales, dtype=self._dtype)
        except ValueError as error:
            raise _damage(tensors, str(error).removeprefix("cpu_ops.pack_gguf: ")) from None

    def _load_experts(self, layer: Any) -> None:
        parallel, tensors = layer.moe_config.moe_parallel_config, self._index.tensors
        block = self._index.layers if self._is_head else extract_layer_index(layer.layer_name)
        stems = (f"blk.{block}.ffn_{name}_exps" for name in ("gate_up", "gate", "up", "down"))
        *inputs, down = (tensors[f"{stem}.weight"] for stem in stems if f"{stem}.weight" in tensors)
        local = slice(None) if layer.expert_map is None else layer.expert_map >= 0

        def own_rows(tensor: StoredTensor, values: Tensor) -> Tensor:
            """This rank's share of the rows of gate, of up, or of both."""
            halves = values.unflatten(1, (2 if "gate_up" in tensor.name else 1, parallel.tp_size, -1))
            return halves[:, :, parallel.tp_rank].flatten(1, 2)[local]

        def pack_inputs(same_type: list[StoredTensor]) -> Experts:
            def gather(read: Callable[[StoredTensor], Tensor]) -> Tensor:
                return torch.cat([own_rows(x, read(x)) for x in same_type], 1)

            scales = gather(lambda x: self._row_scales(x, x.shape[1]))
            bias = gather(self._bias) if self._has_bias(down) else None
            return self._pack_experts(same_type, gather(StoredTensor.data), scales, bias)

        runs = itertools.groupby(inputs, lambda tensor: tensor.type_name)
        gate_up = [pack_inputs(list(run)) for _, run in runs]
        data, scales = _columns(down, parallel.tp_rank, 1, parallel.tp_size), self._row_scales(down, down.shape[1])
        bias = self._bias(down)[local] if self._has_bias(down) and parallel.tp_rank == 0 else None  # The ranks add up.
        moe.attach(layer, gate_up, self._pack_experts([down], data[local], scales[local], bias))

    def _has_bias(self, weight: StoredTensor) -> bool:
        return weight.name.replace(".weight", ".bias") in self._index.tensors

    def _bias(self, weight: StoredTensor) -> Tensor:
        bias = self._index.tensors[weight.name.replace(".weight", ".bias")]
        return _finite(self._floats(bias).to(self._dtype), [bias])

    def _pack_experts(self, tensors: list[StoredTensor], data: Tensor, scales: Tensor, bias: Tensor | None) -> Experts:
        if stored_dtype := FLOAT_TYPES.get(tensors[0].type_name):
            return pack_experts(_finite(data.view(stored_dtype).to(self._dtype), tensors), bias=bias)
        return pack_experts(data, scales, bias=bias, packer=lambda *stacked: self._pack(tensors, *stacked))


def _columns(tensor: StoredTensor, first: int, count: int, parts: int, runs: int = 1) -> Tensor:
    """The bytes of `count` of the equal parts of every row, from part `first` on. Or those of each of its `runs`."""
    data = tensor.data()
    if count == parts:
        return data
    block = 1 if tensor.type_name in FLOAT_TYPES else block_of(tensor.type_name)[0]
    if tensor.shape[-1] % (runs * parts * block) != 0:
        reason = f"the rows of {tensor.name} have {tensor.shape[-1] // block} blocks, which {parts} ranks cannot share"
        raise files.refusal(tensor.path, reason)
    return data.unflatten(-1, (runs, parts, -1))[..., first : first + count, :].flatten(-3)


def _finite(values: Tensor, tensors: list[StoredTensor]) -> Tensor:
    if not all(extreme.isfinite() for extreme in values.aminmax()):
        raise _damage(tensors, f"a weight is not finite in {values.dtype}")
    return values


def _damage(tensors: list[StoredTensor], reason: str) -> ValueError:
    return files.refusal(tensors[0].path, f"{' or '.join(tensor.name for tensor in tensors)} is damaged: {reason}")
