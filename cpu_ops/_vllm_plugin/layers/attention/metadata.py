"""Describes a step's batch with the tensors that `write_kv_cache` and `paged_attention` take."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class StepMetadata:
    """There is one for each set of layers that share a block table."""

    slot_mapping: Tensor
    block_table: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor


def mark_dynamic(tensor: Tensor, *axes: int) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
    return tensor


def placeholder(tokens: int, slot: int = -1) -> StepMetadata:
    """Returns a batch of two empty requests, for a layer to hold while the model is traced.

    Every size is at least 2, because Dynamo treats sizes of 0 and 1 as constants. Each layer needs its own placeholder,
    because Dynamo merges inputs that are the same tensor, and the layers may later get different block tables.
    """
    return StepMetadata(
        slot_mapping=mark_dynamic(torch.full((tokens,), slot), 0),
        block_table=mark_dynamic(torch.zeros(2, 2, dtype=torch.int32), 0, 1),
        query_start_loc=mark_dynamic(torch.zeros(3, dtype=torch.int32), 0),
        seq_lens=mark_dynamic(torch.zeros(2, dtype=torch.int32), 0),
    )


def for_encoder(query_start_loc: Tensor, block_size: int) -> tuple[StepMetadata, int]:
    """Lays whole requests out one after another in a scratch cache. Also returns the number of blocks they take."""
    lengths = query_start_loc.diff()
    blocks = -(-lengths // block_size)
    first = blocks.cumsum(0) - blocks
    shifts = (first * block_size - query_start_loc[:-1]).repeat_interleave(lengths)
    table = first[:, None] + torch.arange(int(blocks.max()))
    return StepMetadata(torch.arange(len(shifts)) + shifts, table.int(), query_start_loc, lengths), int(blocks.sum())
