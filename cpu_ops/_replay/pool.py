"""The memory for the activations of recorded steps."""

import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_SMALLEST_BYTES = 256


def extent_of(size: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements there are from a tensor's first to its last."""
    return 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True) if length)


class BufferPool:
    """Lends buffers, which it takes back when the last tensor on them is gone, and never frees.

    A recording holds addresses, so those must stay valid. But the layers of a step should still reuse the same few
    buffers, which stay in the cache. Only one step runs at a time, so all recordings can share a pool. Sizes are
    rounded up to powers of two, so that batches of similar sizes share buffers too.
    """

    def __init__(self) -> None:
        self._by_address: dict[int, Tensor] = {}
        self._free: dict[int, list[Tensor]] = defaultdict(list)

    def empty_strided(self, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
        capacity = max(_SMALLEST_BYTES, 1 << (extent_of(size, stride) * dtype.itemsize - 1).bit_length())
        free = self._free[capacity]
        with torch.inference_mode(False):  # A later step may run in any mode.
            buffer = free.pop() if free else torch.empty(capacity, dtype=torch.uint8, device="cpu")
        self._by_address[buffer.data_ptr()] = buffer
        # The loan gets a storage of its own, which keeps this view of the buffer alive for as long as it lives.
        loan = buffer.numpy().data
        weakref.finalize(loan, free.append, buffer)
        return torch.frombuffer(loan, dtype=dtype).as_strided(size, stride)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._by_address.values()))

    def lends(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._by_address

    def lasting(self, tensor: Tensor) -> Tensor:
        """The same elements, as a tensor that can be kept without keeping a buffer from being lent again."""
        buffer = self._by_address.get(tensor.untyped_storage().data_ptr())
        if buffer is None:
            return tensor
        return buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def zero(self) -> None:
        for buffer in self._by_address.values():
            buffer.zero_()
