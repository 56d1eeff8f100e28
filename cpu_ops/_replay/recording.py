"""A recorded step, and how it is run again."""

import contextlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from cpu_ops._replay.pool import BufferPool
from cpu_ops._runtime.library import ops

_NO_SCOPE = contextlib.nullcontext()


class Diverged(Exception):
    """A replay has come to a branch that the recorded step took the other way."""


@dataclass(frozen=True)
class TorchCall:
    """An op that has no prepared form, such as gloo's all-reduce. It goes through torch every time."""

    position: int  # How many of the step's prepared calls come before it.
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    destinations: list[Tensor | None]  # Where later calls expect each of its results. None if that is an argument.
    branch: bool | None = None  # What it returned, if the step has branched on that.

    def run(self) -> None:
        result = self.op(*self.args, **self.kwargs)
        if self.branch is not None and result != self.branch:
            raise Diverged
        results = [result] if isinstance(result, Tensor) else pytree.tree_leaves(result)
        for destination, result in zip(self.destinations, results, strict=True):
            if destination is not None:
                destination.copy_(result)


class Recording:
    """The calls that one step made. Running them again reads the present contents of the same tensors.

    Attributes:
        pool: Where its activations are. The prepared calls hold only addresses, so this keeps that memory alive.
        step: The number by which the library knows the prepared calls.
        calls: How many of those there are.
        outputs: What the step returned. They are overwritten by the next step that uses the same pool.
    """

    def __init__(self, inputs: Sequence[Tensor], pool: BufferPool) -> None:
        self.pool = pool
        self.step: int = ops._step_new.default([tensor.data_ptr() for tensor in inputs])
        weakref.finalize(self, ops._step_delete.default, self.step).atexit = False
        self.calls = 0
        self.torch_calls: list[TorchCall] = []
        self.outputs: tuple[Tensor, ...] = ()
        self._layouts = _layouts_of(inputs)
        self._storages: dict[int, torch.UntypedStorage] = {}
        for tensor in inputs:
            self.keep_alive(tensor)

    def keep_alive(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storages[id(storage)] = storage

    def reads(self, inputs: Sequence[Tensor]) -> bool:
        """Whether these are the same memory, in the same shapes, as the inputs that it was recorded with."""
        return _layouts_of(inputs) == self._layouts

    def replay(self) -> tuple[Tensor, ...]:
        profile = torch.autograd.profiler._is_profiler_enabled
        begin, check = 0, True
        for call in self.torch_calls:
            if check or call.position > begin:
                ops._replay.default(self.step, begin, call.position, check, profile)
            with torch.profiler.record_function("cpu_ops::torch_call") if profile else _NO_SCOPE:
                call.run()
            begin, check = call.position, False
        if check or self.calls > begin:
            ops._replay.default(self.step, begin, self.calls, check, profile)
        return self.outputs


def _layouts_of(tensors: Sequence[Tensor]) -> list[Any]:
    return [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
