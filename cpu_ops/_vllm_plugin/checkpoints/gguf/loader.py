"""Fills a model's layers from GGUF files, and packs each layer straight from the mapped file.

vLLM builds the model as if it were not quantised. Its large parameters are never touched, and so take no memory.

Only a model's own code knows which tensors it merges into a layer, and which rows of them go to which rank. So each
matrix is loaded as a stand-in, whose elements are addresses: a tensor's number, a row, and one of as many equal parts
of that row as there are ranks. What arrives in a layer's parameter then says what to read.
"""

from collections.abc import Iterator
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
from cpu_ops._vllm_plugin import allocator, dtype_of
from cpu_ops._vllm_plugin.checkpoints.gguf import LOAD_FORMAT, files, folder
from cpu_ops._vllm_plugin.checkpoints.gguf.header import FLOAT_TYPES, StoredTensor
from cpu_ops._vllm_plugin.layers import linear, moe
from cpu_ops._weights.formats.blocks import block_of
from cpu_ops._weights.packed_weight import PackedWeight, pack

# An address is (tensor's number << 40) + (row << 12) + part. Numbers start at 1, since vLLM pads with rows of zeros.
_NUMBER_SHIFT, _ROW_SHIFT = 40, 12


@register_model_loader(LOAD_FORMAT)
class Loader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        """The files were found, and fetched if need be, before the engine started."""

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        _Load(folder.read_index(Path(model_config.model)), model_config).fill(model)


class _Load:
    def __init__(self, index: folder.Index, config: ModelConfig) -> None:
        self._index, self._dtype, self._head_size = index, dtype_of(config), config.get_head_size()
        self._numbered = dict(enumerate(index.tensors.values(), 1))
        self._ranks = get_tensor_model_parallel_world_size()

    def fill(self, model: Any) -> None:
        routers = [module for name, module in model.named_modules() if moe.is_router(name)]
        tied = [list(filter(linear.is_unquantized, x)) for x in linear.owners_of_weights(model) if x[0] not in routers]
        for module, *_ in tied:
            parts = self._ranks * module.weight.shape[1] // module.input_size
            module.weight.data = torch.zeros(len(module.weight), parts, dtype=torch.int64)

        model.load_weights(self._stand_ins())

        for modules in tied:
            linear.attach(modules, *self._pack_addresses(modules[0].weight.data))
            modules[0].weight.data = torch.empty(0, 0, dtype=self._dtype)
            allocator.release_free_memory()
        for module in model.modules():
            if "w13_weight" in module._parameters:
                self._load_experts(module)

    def _stand_ins(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the checkpoint that the model loads. Vectors and routers are small, and stand for themselves."""
        for number, tensor in self._numbered.items():
            if not (name := self._index.names.get(tensor.name)):
                continue
            if len(tensor.shape) == 1 or ".ffn_gate_inp." in tensor.name:
                values = self._floats(tensor) - (self._index.norm_offset if "norm" in tensor.name else 0)
                values = _finite(values.to(self._dtype), [tensor])
            else:
                rows = torch.arange(tensor.shape[0])[:, None]
                values = (number << _NUMBER_SHIFT) + (rows << _ROW_SHIFT) + torch.arange(self._ranks)
            if self._index.interleaves_heads and tensor.name.split(".")[-2] in ("attn_q", "attn_k"):
                values = values.unflatten(0, (-1, self._head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
            yield name, values

    def _floats(self, tensor: StoredTensor) -> Tensor:
        if tensor.type_name not in FLOAT_TYPES:
            rows = tensor.data().view(-1, tensor.data().shape[-1])
            return (
                self._pack([tensor], rows, self._row_scales(tensor, len(rows))).unpack(torch.float32).view(tensor.shape)
            )
        return tensor.floats().float()

    def _row_scales(self, tensor: StoredTensor, rows: int) -> Tensor:
        """NVFP4's factors: [rows, 1] for a matrix, or [experts, rows, 1]. Other types have none, and ignore these."""
        stored = self._index.tensors.get(tensor.name.removesuffix("weight") + "scale")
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
            data = _columns(tensor, int(parts[0]), len(parts), self._ranks)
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
        number, parallel = extract_layer_index(layer.layer_name), layer.moe_config.moe_parallel_config
        gate, up, down = (self._index.tensors[f"blk.{number}.ffn_{x}_exps.weight"] for x in ("gate", "up", "down"))
        if gate.type_name != up.type_name:
            raise files.refusal(up.path, f"{gate.name} is {gate.type_name}, so {up.name} must be that too")
        local = slice(None) if layer.expert_map is None else layer.expert_map >= 0

        def pack_projection(tensors: list[StoredTensor], data: Tensor) -> Experts:
            if tensors[0].type_name in FLOAT_TYPES:
                return pack_experts(_finite(data.view(FLOAT_TYPES[tensors[0].type_name]).to(self._dtype), tensors))
            scales = torch.cat([self._row_scales(x, data.shape[1] // len(tensors)) for x in tensors], 1)[local]
            return pack_experts(data, scales, packer=lambda *stacked: self._pack(tensors, *stacked))

        halves = (x.data().chunk(parallel.tp_size, 1)[parallel.tp_rank][local] for x in (gate, up))
        gate_up = pack_projection([gate, up], torch.cat(list(halves), 1))
        moe.attach(
            layer, gate_up, pack_projection([down], _columns(down, parallel.tp_rank, 1, parallel.tp_size)[local])
        )


def _columns(tensor: StoredTensor, first: int, count: int, parts: int) -> Tensor:
    """The bytes of `count` of the equal parts of every row, from part `first` on."""
    data = tensor.data()
    if count == parts:
        return data
    block = 1 if tensor.type_name in FLOAT_TYPES else block_of(tensor.type_name)[0]
    if tensor.shape[-1] % (parts * block) != 0:
        reason = f"the rows of {tensor.name} have {tensor.shape[-1] // block} blocks, which {parts} ranks cannot share"
        raise files.refusal(tensor.path, reason)
    size = data.shape[-1] // parts
    return data[..., first * size : (first + count) * size]


def _finite(values: Tensor, tensors: list[StoredTensor]) -> Tensor:
    if not all(extreme.isfinite() for extreme in values.aminmax()):
        raise _damage(tensors, f"a weight is not finite in {values.dtype}")
    return values


def _damage(tensors: list[StoredTensor], reason: str) -> ValueError:
    return files.refusal(tensors[0].path, f"{' or '.join(tensor.name for tensor in tensors)} is damaged: {reason}")
