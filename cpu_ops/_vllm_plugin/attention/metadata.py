"""Describes a step's batch with the tensors that `write_kv_cache` and `paged_attention` take."""

import itertools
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


def for_images(step: StepMetadata, ranges: dict[int, list[tuple[int, int]]]) -> StepMetadata:
    """Describes a second, non-causal pass over the tokens of images, for models such as Gemma 3.

    There, a token of an image also attends to the later tokens of that image. So each image becomes a request of its
    own, which ends where the image ends. `ranges` maps each request to the first and last position of each of its
    images. The result's `slot_mapping` holds no slots, but the rows of the batch that are the queries of this pass.
    """
    requests, lengths, rows = [], [], []
    for request, images in ranges.items():
        length, start, end = int(step.seq_lens[request]), *step.query_start_loc[request : request + 2].tolist()
        shift = end - length  # Adding this to a position gives its row in the batch.
        for first, last in images:
            if tokens := range(max(first + shift, start), min(last + 1 + shift, end)):
                requests.append(request)
                lengths.append(tokens.stop - shift)
                rows.append(tokens)
    return StepMetadata(
        torch.tensor([*itertools.chain(*rows)], dtype=torch.int64),
        step.block_table[requests],
        torch.tensor([0, *itertools.accumulate(map(len, rows))], dtype=torch.int32),
        torch.tensor(lengths, dtype=torch.int32),
    )
