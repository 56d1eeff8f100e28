"""Replays a function for callers who bring new tensors to each call, and keep its results."""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cpu_ops._replay.pool import BufferPool, extent_of
from cpu_ops._replay.recorder import NotReplayable, record
from cpu_ops._replay.recording import Diverged, Recording
from cpu_ops._runtime import settings

log = logging.getLogger("cpu_ops.replay")

Function = Callable[[Sequence[Tensor]], Sequence[Any]]

# Past these sizes a call's arithmetic hides its Python, and copying its inputs or holding its activations costs more.
_MOST_INPUT_BYTES = 4 << 20
_MOST_POOL_BYTES = 64 << 20

# Further kinds of call run as usual. Evicting instead would make a caller that has more kinds record all the time.
_MOST_RECORDINGS = 512


@dataclass(frozen=True)
class _Entry:
    recording: Recording
    inputs: list[Tensor]  # The copies that it was recorded with.
    results: Sequence[Any]  # `_OUTPUT` stands for the recording's next output.


class Replayer:
    """Runs a kind of call as usual the first time, records it the second time, and replays it from then on.

    The activations of all its recordings share one pool. So a call that comes during another one runs as usual.
    """

    def __init__(self, *, is_pure: bool = False) -> None:
        """A pure function can run twice. Its recordings are checked that way, and it may branch on tensors."""
        self._is_pure = is_pure
        self._lock = threading.Lock()
        self._pool = BufferPool()
        self._entries: dict[Hashable, dict[Hashable, _Entry | None]] = {}  # None if it could not be recorded.
        self._seen: dict[Hashable, set[Hashable]] = {}

    def forget(self, context: Hashable) -> None:
        """Drops the recordings of a context, and so lets go of the memory that they read."""
        self._entries.pop(context, None)
        self._seen.pop(context, None)

    def call(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        context: Hashable,
        key: Hashable,
        why_not: Callable[[], str | None] = lambda: None,
    ) -> Sequence[Any]:
        """Returns function(inputs), whose tensors the caller may keep.

        Args:
            function: It must not write to `inputs`, since it may be given copies.
            context: Identifies all other memory that it reads or writes.
            key: Identifies all else that it depends on.
            why_not: Is asked after the call has been recorded, and may give a reason not to replay it.
        """
        # Another dispatch mode wants to see each op. It may be the recorder of an enclosing call.
        if torch._C._len_torch_dispatch_stack() or not self._lock.acquire(blocking=False):
            return function(inputs)
        try:
            key = (key, torch.get_num_threads(), *((x.shape, x.stride(), x.dtype) for x in inputs))
            if entry := self._entries.get(context, {}).get(key):
                return self._replay(entry, inputs)
            if self._is_time_to_record(context, key, inputs):
                return self._record(function, inputs, self._entries.setdefault(context, {}), key, why_not)
        except Diverged:
            pass
        finally:
            self._lock.release()
        return function(inputs)

    def _is_time_to_record(self, context: Hashable, key: Hashable, inputs: Sequence[Tensor]) -> bool:
        if key in self._entries.get(context, ()) or sum(map(len, list(self._entries.values()))) >= _MOST_RECORDINGS:
            return False
        seen = self._seen.setdefault(context, set())
        if key in seen:
            return (
                settings.replay()
                and all(x.is_cpu for x in inputs)
                and sum(_memory_of(x).nbytes for x in inputs) <= _MOST_INPUT_BYTES
            )
        if len(seen) >= _MOST_RECORDINGS:
            seen.clear()
        seen.add(key)
        return False

    def _record(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        entries: dict[Hashable, _Entry | None],
        key: Hashable,
        why_not: Callable[[], str | None],
    ) -> Sequence[Any]:
        with torch.inference_mode(False), torch.no_grad():
            copies = [_memory_of(x).clone().as_strided(x.shape, x.stride()) for x in inputs]
        others: list[Any] = []

        def step() -> tuple[Tensor, ...]:
            results = function(copies)
            others[:] = [_OUTPUT if isinstance(x, Tensor) else x for x in results]
            return tuple(x for x in results if isinstance(x, Tensor))

        try:
            rewind = (lambda: None) if self._is_pure else None
            recording = record(step, copies, self._pool, rewind=rewind, may_branch=self._is_pure)
            if obstacle := why_not():
                raise NotReplayable(obstacle, recording.outputs)
        except NotReplayable as reason:
            log.info("a call is not replayed, since %s", reason)
            entries[key] = None
            return _merged(others, _own_copies(reason.outputs))
        entries[key] = _Entry(recording, copies, others)
        if self._pool.nbytes > _MOST_POOL_BYTES:
            entries[key], self._pool = None, BufferPool()
        return _merged(others, _own_copies(recording.outputs))

    def _replay(self, entry: _Entry, inputs: Sequence[Tensor]) -> Sequence[Any]:
        for copy, x in zip(entry.inputs, inputs, strict=True):
            copy.copy_(x) if x.is_contiguous() else _memory_of(copy).copy_(_memory_of(x))
        return _merged(entry.results, _own_copies(entry.recording.replay()))


_OUTPUT = object()


def _merged(results: Sequence[Any], outputs: Sequence[Tensor]) -> list[Any]:
    remaining = iter(outputs)
    return [next(remaining) if x is _OUTPUT else x for x in results]


def _memory_of(tensor: Tensor) -> Tensor:
    """All elements from a tensor's first to its last, as a vector."""
    return tensor.as_strided((extent_of(tensor.shape, tensor.stride()) if tensor.numel() else 0,), (1,))


def _own_copies(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Copies with the same strides. Those of outputs that share memory share it too."""
    addresses = [x.untyped_storage().data_ptr() for x in outputs]
    if len(set(addresses)) == len(outputs) and all(x.is_contiguous() for x in outputs):
        return [x.clone() for x in outputs]
    ends: dict[int, int] = {}
    for x in outputs:
        address, end = x.untyped_storage().data_ptr(), (int(x.storage_offset()) + len(_memory_of(x))) * x.itemsize
        ends[address] = max(ends.get(address, 0), end)
    copies: dict[int, torch.UntypedStorage] = {}
    results = []
    for x in outputs:
        storage = x.untyped_storage()
        if (address := storage.data_ptr()) not in copies:
            copies[address] = x.new_empty(0, dtype=torch.uint8).set_(storage)[: ends[address]].clone().untyped_storage()
        results.append(x.new_empty(0).set_(copies[address], x.storage_offset(), x.shape, x.stride()))
    return results
