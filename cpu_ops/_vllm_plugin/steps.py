"""A step's batch, in the terms of `write_kv_cache` and `paged_attention`."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Step:
    """For the layers that share a block table."""

    slot_mapping: Tensor
    block_table: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor


def dynamic(tensor: Tensor, *axes: int) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
    return tensor


def stand_in(tokens: int, slot: int = -1) -> Step:
    """Requests with no tokens, for tracing.

    Dynamo would take a size of 0 or 1 for a constant, and would merge tensors that layers share, though those layers
    may turn out to have different block tables. So each layer has its own, with sizes of 2 and more.
    """
    return Step(
        slot_mapping=dynamic(torch.full((tokens,), slot), 0),
        block_table=dynamic(torch.zeros(2, 2, dtype=torch.int32), 0, 1),
        query_start_loc=dynamic(torch.zeros(3, dtype=torch.int32), 0),
        seq_lens=dynamic(torch.zeros(2, dtype=torch.int32), 0),
    )


def packed(query_start_loc: Tensor, block_size: int) -> tuple[Step, int]:
    """Whole requests, one after the other in a cache of their own. Also returns how many blocks that takes."""
    lengths = query_start_loc.diff()
    blocks = -(-lengths // block_size)
    first = blocks.cumsum(0) - blocks
    shifts = (first * block_size - query_start_loc[:-1]).repeat_interleave(lengths)
    table = first[:, None] + torch.arange(int(blocks.max()))
    return Step(torch.arange(len(shifts)) + shifts, table.int(), query_start_loc, lengths), int(blocks.sum())


def of_images(step: Step, ranges: dict[int, list[tuple[int, int]]]) -> Step:
    """In some models, such as Gemma 3, the tokens of an image also see those after them in that image.

    That is attention with no order, over a request that ends with the image. `ranges` has each request's first and last
    positions of images. The result's `slot_mapping` holds the rows of the batch that are its queries.
    """
    requests, lengths, rows = [], [], []
    for request, images in ranges.items():
        length, start, end = int(step.seq_lens[request]), *step.query_start_loc[request : request + 2].tolist()
        shift = end - length  # From a position to its row.
        for first, last in images:
            if tokens := range(max(first + shift, start), min(last + 1 + shift, end)):
                requests.append(request)
                lengths.append(tokens.stop - shift)
                rows.append(tokens)
    return Step(
        torch.tensor([*itertools.chain(*rows)], dtype=torch.int64),
        step.block_table[requests],
        torch.tensor([0, *itertools.accumulate(map(len, rows))], dtype=torch.int32),
        torch.tensor(lengths, dtype=torch.int32),
    )
