"""The memory of a paged KV cache, and which of its blocks each row of a batch has."""

import array
import collections
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from cpu_ops._ops.attention import allocate_kv_cache, write_kv_cache
from cpu_ops._optimize.transformers.attention import Layout
from cpu_ops._replay import Replayer

BLOCK_SIZE = 128  # A whole tile of attention.
_FEWEST_BLOCKS = 8

HeadShape = tuple[int, int]  # The KV heads of a layer, and their size.


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class Pages:
    """It outlives a cache and serves the next one, because the recordings of `replayer` hold its addresses."""

    def __init__(self, shapes: Sequence[HeadShape], dtype: torch.dtype, *, keeps_tokens: bool) -> None:
        """Without `keeps_tokens`, as in an encoder, the layers take turns in the same memory."""
        self.shapes, self.dtype, self.keeps_tokens = shapes, dtype, keeps_tokens
        self.memories: list[Tensor] = []
        self._allocate(_FEWEST_BLOCKS)
        self.clear(0)

    def clear(self, rows: int) -> None:
        self._tables: list[list[int]] = [[] for _ in range(rows)]
        self.lengths = [0] * rows
        self._free: list[int] | None = None  # None while rows may share blocks, or may have dropped some.

    def _allocate(self, blocks: int) -> None:
        if self.keeps_tokens:
            memories = [allocate_kv_cache(blocks, BLOCK_SIZE, *shape, self.dtype) for shape in self.shapes]
            for new, old in zip(memories, self.memories, strict=False):
                new[: len(old)] = old
        else:
            by_shape = {shape: allocate_kv_cache(blocks, BLOCK_SIZE, *shape, self.dtype) for shape in set(self.shapes)}
            memories = [by_shape[shape] for shape in self.shapes]
        self.memories, self.replayer = memories, Replayer(is_pure=True)

    def select_rows(self, rows: list[int]) -> None:
        """Beam search does this at each step. Rows share their blocks until one of them writes to a block."""
        self._tables, self.lengths = [list(self._tables[row]) for row in rows], [self.lengths[row] for row in rows]
        self._free = None

    def shorten(self, lengths: list[int]) -> None:
        self._tables = [table[: -(-length // BLOCK_SIZE)] for table, length in zip(self._tables, lengths, strict=True)]
        self.lengths, self._free = lengths, None

    def append(self, counts: list[int], places: Tensor | None) -> Layout:
        """Makes room for some more tokens in each row."""
        starts, lengths = self.lengths, [length + count for length, count in zip(self.lengths, counts, strict=True)]
        if self._free is None:
            self._unshare_last_blocks()
        missing = [-(-length // BLOCK_SIZE) - len(table) for length, table in zip(lengths, self._tables, strict=True)]
        blocks = iter(self._take(sum(missing)))
        for table, count in zip(self._tables, missing, strict=True):
            table += itertools.islice(blocks, count)
        self.lengths = lengths

        # An empty request at the end keeps all sizes above 1, which Dynamo would compile again for. The table's width
        # seldom changes, since each needs a recording.
        width = _power_of_two(max(_FEWEST_BLOCKS, *map(len, self._tables)))
        padded = itertools.chain.from_iterable(x + [0] * (width - len(x)) for x in (*self._tables, []))
        batch = (padded, itertools.accumulate([*counts, 0], initial=0), [*lengths, 0])
        block_table, query_starts, seq_lens = (torch.frombuffer(array.array("i", x), dtype=torch.int32) for x in batch)
        return Layout(self._slots(starts), block_table.view(-1, width), query_starts, seq_lens, places)

    def _slots(self, starts: list[int]) -> Tensor:
        """Of each row's tokens from its start on."""
        rows = zip(self._tables, starts, self.lengths, strict=True)
        slots = [table[i // BLOCK_SIZE] * BLOCK_SIZE + i % BLOCK_SIZE for table, *ends in rows for i in range(*ends)]
        return torch.tensor(slots, dtype=torch.long, device="cpu")

    def _take(self, count: int) -> list[int]:
        assert self._free is not None
        if count > len(self._free):
            blocks = len(self.memories[0])
            self._allocate(_power_of_two(blocks + count - len(self._free)))
            self._free += range(blocks, len(self.memories[0]))
        taken, self._free[:count] = self._free[:count], []
        return taken

    def _unshare_last_blocks(self) -> None:
        """Finds the free blocks, and gives each row a copy of its own of the block that it is filling."""
        owners = collections.Counter(itertools.chain.from_iterable(self._tables))
        self._free = [block for block in range(len(self.memories[0])) if block not in owners]
        sources, copies = [], []
        for table, length in zip(self._tables, self.lengths, strict=True):
            if length % BLOCK_SIZE and owners[table[-1]] > 1:
                owners[table[-1]] -= 1
                sources.append(table[-1])
                [table[-1]] = self._take(1)
                copies.append(table[-1])
        if sources:
            source, copy = torch.tensor([sources, copies], device="cpu")
            for memory in self.memories:
                memory.index_copy_(0, copy, memory.index_select(0, source))

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        """The keys and the values of all rows, end to end, each as [tokens, heads, head_size]."""
        slots, memory = self._slots([0] * len(self.lengths)), self.memories[layer]
        heads = torch.arange(memory.shape[1], device="cpu")
        within = _places_in_a_block(self.shapes[layer][1], self.dtype)[slots % BLOCK_SIZE]
        both = memory.flatten(2)[(slots // BLOCK_SIZE)[:, None, None], heads[:, None], within[:, None]]
        keys, values = both.chunk(2, -1)
        return keys, values


def _places_in_a_block(head_size: int, dtype: torch.dtype) -> Tensor:
    """[slot, 2 * head_size]: where each element of a key, and then of a value, is in its block.

    That depends on the ISA. So this writes numbers to a block, a byte at a time, and looks where they have gone.
    """
    numbers = torch.arange(BLOCK_SIZE * 2 * head_size, device="cpu").view(BLOCK_SIZE, 1, -1)
    block = allocate_kv_cache(1, BLOCK_SIZE, 1, head_size, dtype)
    found = torch.zeros(block.numel(), dtype=torch.long, device="cpu")
    for shift in (0, 8, 16):
        keys, values = (numbers >> shift & 0xFF).to(dtype).chunk(2, -1)
        write_kv_cache(keys, values, block, torch.arange(BLOCK_SIZE, device="cpu"))
        found += block.flatten().long() << shift
    return found.argsort().view(BLOCK_SIZE, -1)
