"""Turns a saved checkpoint's tensors into stand-ins, and a layer that is made of those into packed weights."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from cpu_ops._vllm_plugin import dtype_of
from cpu_ops._vllm_plugin.checkpoints.saved import stand_ins
from cpu_ops._vllm_plugin.checkpoints.saved.tensors import FORMAT, Quantized, row_bytes
from cpu_ops._vllm_plugin.refusal import Refusal
from cpu_ops._weights.formats.blocks import BlockFormat, block_of

# The tensors that stand-ins are on their way for, by their numbers. Their blocks are in mapped files.
_tensors: dict[int, Quantized] = {}


def _refusal(reason: str) -> Refusal:
    return Refusal(f"cpu-ops cannot serve this quantised checkpoint: {reason}")


def with_stand_ins(weights: Iterable[tuple[str, Tensor]], model_config: Any) -> Iterator[tuple[str, Tensor]]:
    """Passes on the weights of any other checkpoint as they are."""
    described = model_config.model_arch_config.quantization_config or {}
    is_saved = str(described.get("quant_method")).startswith("cpu_int")
    if is_saved and described.get("format") != FORMAT:
        raise _refusal(f"it is in format {described.get('format')}, and this release reads {FORMAT}; upgrade cpu-ops")
    for name, data in weights:
        if not (is_saved and ":" in name):
            yield name, data
            continue
        try:
            tensor = _tensors[len(_tensors) + 1] = Quantized.read(name, data)
        except ValueError as error:
            raise _refusal(str(error)) from None
        yield tensor.name, stand_ins.stand_in(len(_tensors), tensor.shape, dtype_of(model_config))


def stored_blocks(weight: Tensor) -> list[tuple[str, Tensor]] | None:
    """The type and the blocks of each run of a layer's rows, or None if it has real values."""
    if not _tensors or not weight[:, 0].isnan().any():
        return None
    if not (addresses := stand_ins.addresses_in(weight)):
        raise _refusal("vLLM changes or splits a layer's rows in a way that their blocks cannot follow")
    numbers, counts = addresses.numbers.unique_consecutive(return_counts=True)
    pieces: list[tuple[str, Tensor]] = []
    for number, rows in zip(numbers.tolist(), addresses.rows.split(counts.tolist()), strict=True):
        if number:
            pieces += _rows_of(_tensors[number], rows, addresses.first_column, weight.shape[1])
        else:  # Padding follows the rows that it pads.
            format, data = BlockFormat.quantize(weight.new_zeros(len(rows), weight.shape[1]), pieces[-1][0])
            pieces.append((pieces[-1][0], format.blocks(data)[0]))
    return [(kind, torch.cat([x for _, x in run])) for kind, run in itertools.groupby(pieces, lambda piece: piece[0])]


def _rows_of(tensor: Quantized, rows: Tensor, first_column: int, width: int) -> Iterator[tuple[str, Tensor]]:
    ends = torch.tensor([len(blocks) for _, blocks in tensor.runs], device="cpu").cumsum(0)
    runs, counts = torch.bucketize(rows, ends, right=True).unique_consecutive(return_counts=True)
    for run, of_run in zip(runs.tolist(), rows.split(counts.tolist()), strict=True):
        type_name, blocks = tensor.runs[run]
        weights, _ = block_of(type_name)
        if width != tensor.shape[-1] and width % weights != 0:
            raise _refusal(f"{tensor.name} has blocks of {weights} columns, but each rank needs {width} of its columns")
        columns = slice(row_bytes(type_name, first_column), row_bytes(type_name, first_column + width))
        yield type_name, blocks[:, columns].index_select(0, of_run - (ends[run] - len(blocks)))


def finish(model: nn.Module) -> None:
    """Unmaps the files, and refuses a model in which a stand-in has become a weight."""
    if not _tensors:
        return
    _tensors.clear()
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and parameter.is_floating_point() and parameter.isnan().any():
            raise _refusal(f"it has {name} quantised, and with these settings vLLM needs its plain values")
