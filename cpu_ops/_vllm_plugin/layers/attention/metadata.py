"""Describes a step's batch with the tensors that `write_kv_cache` and `paged_attention` take."""

from dataclasses import dataclass

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group

from cpu_ops._ops.attention import note_read_rows

# Inductor decides from a size's first value which of its loops are worth threads.
_READ_ROWS_WHILE_TRACED = 60


@dataclass
class ReadRows:
    """The rows whose hidden states the runner will read, and where each request starts among them."""

    rows: Tensor
    starts: Tensor


@dataclass
class StepMetadata:
    """There is one for each set of layers that share a block table."""

    slot_mapping: Tensor
    block_table: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor
    read: ReadRows | None = None  # None for an encoder, and for a pass over images.

    def noted_starts(self, tokens: int) -> Tensor:
        """`query_start_loc`, in the form that lets a compiled graph skip the rows that nobody reads."""
        if self.read is None:
            return self.query_start_loc
        return note_read_rows(self.query_start_loc, tokens, self.read.rows, self.read.starts)


def mark_dynamic(tensor: Tensor, *axes: int) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
    return tensor


def placeholder(tokens: int, slot: int = -1, *, may_skip_rows: bool = False) -> StepMetadata:
    """Returns a batch of two empty requests, for a layer to hold while the model is traced.

    Every size is at least 2, because Dynamo treats sizes of 0 and 1 as constants. Each layer needs its own placeholder,
    because Dynamo merges inputs that are the same tensor, and the layers may later get different block tables.
    """
    read = ReadRows(
        rows=mark_dynamic(torch.zeros(_READ_ROWS_WHILE_TRACED, dtype=torch.int64), 0),
        starts=mark_dynamic(torch.zeros(3, dtype=torch.int32), 0),
    )
    return StepMetadata(
        slot_mapping=mark_dynamic(torch.full((tokens,), slot), 0),
        block_table=mark_dynamic(torch.zeros(2, 2, dtype=torch.int32), 0, 1),
        query_start_loc=mark_dynamic(torch.zeros(3, dtype=torch.int32), 0),
        seq_lens=mark_dynamic(torch.zeros(2, dtype=torch.int32), 0),
        read=read if may_skip_rows else None,
    )


def for_tracing(config: VllmConfig, *, is_encoder: bool) -> StepMetadata:
    """A layer's placeholder. A pooler reads every row, and so does the next rank of a pipeline."""
    may_skip_rows = not is_encoder and config.model_config.runner_type != "pooling" and get_pp_group().is_last_rank
    return placeholder(config.scheduler_config.max_num_batched_tokens + 1, may_skip_rows=may_skip_rows)


def for_encoder(query_start_loc: Tensor, block_size: int) -> tuple[StepMetadata, int]:
    """Lays whole requests out one after another in a scratch cache. Also returns the number of blocks they take."""
    lengths = query_start_loc.diff()
    blocks = -(-lengths // block_size)
    first = blocks.cumsum(0) - blocks
    shifts = (first * block_size - query_start_loc[:-1]).repeat_interleave(lengths)
    table = first[:, None] + torch.arange(int(blocks.max()))
    return StepMetadata(torch.arange(len(shifts)) + shifts, table.int(), query_start_loc, lengths), int(blocks.sum())
