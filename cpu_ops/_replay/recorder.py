"""Watches a step run, and sorts what it does into prepared calls, Inductor's kernels and calls of torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from cpu_ops._replay import inductor
from cpu_ops._replay.pool import BufferPool
from cpu_ops._replay.recording import Recording, TorchCall
from cpu_ops._runtime.library import FAKES, graph_ops, ops

# An op of any other library might read more than its arguments. vLLM's opaque layers do: they look the batch up.
_SELF_CONTAINED = {"aten", "prims", "inductor", "_c10d_functional", "cpu_ops", "zentorch"}

# Inside the step's parallel region, a kernel of Inductor's gets one thread. With more elements than this in a buffer,
# leaving the region so that it gets them all costs less.
_MOST_ELEMENTS_FOR_ONE_THREAD = 1 << 16


class NotReplayable(Exception):
    """Says why a step cannot be replayed. It has still run, and `outputs` has its results."""

    def __init__(self, reason: str, outputs: tuple[Tensor, ...]) -> None:
        super().__init__(reason)
        self.outputs = outputs


def record(
    step: Callable[[], tuple[Tensor, ...]],
    inputs: Sequence[Tensor],
    pool: BufferPool,
    *,
    rewind: Callable[[], None] | None = None,
    may_branch: bool = False,
) -> Recording:
    """Runs `step`, whose results are then the recording's `outputs`.

    Args:
        step: Calls code that Inductor has already compiled. Its calls must not depend on any tensor's values.
        inputs: The tensors that will be refilled between replays.
        pool: The memory for the activations.
        rewind: Undoes whatever would make a second run of the step differ from the first. If it is given, the step is
            replayed at once and the results are compared, which finds any work that bypassed the recorder.
        may_branch: Lets the step branch on `bool(tensor)`. A replay then raises `Diverged` if it finds the other value.
    """
    recorder = _Recorder(Recording(inputs, pool), may_branch)
    with inductor.intercepted(recorder.allocate, recorder.add_kernel), recorder:
        outputs = step()
    if not recorder.saw_compiled_code:
        raise NotReplayable("it does not run through Inductor's Python wrapper", outputs)
    if recorder.obstacle:
        raise NotReplayable(recorder.obstacle, outputs)

    recording = recorder.recording
    recording.outputs = tuple(map(pool.lasting, outputs))
    if rewind:
        expected = [_bytes_of(output) for output in outputs]
        pool.zero()
        rewind()
        if not all(map(torch.equal, map(_bytes_of, recording.replay()), expected)):
            rewind()
            raise NotReplayable("a replay gave other results than the step itself", step())
    return recording


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.flatten().clone().view(torch.uint8)


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _why_not_replayable(op: Any, operands: list[Tensor], result: Any) -> str | None:
    if op.namespace not in _SELF_CONTAINED:
        return f"it calls {op}, which may depend on more than its arguments"
    if not all(x.is_cpu and x.layout == torch.strided and not x.is_nested for x in (*operands, *_tensors_in(result))):
        return f"it calls {op} on a tensor that is not dense, or not on the CPU"
    # Indexing has this tag because of masks, which select a varying number of elements.
    is_plain_indexing = op is torch.ops.aten.index.Tensor and not any(x.dtype == torch.bool for x in operands[1:])
    has_varying_shape = torch.Tag.dynamic_output_shape in op.tags and not is_plain_indexing
    if has_varying_shape or not all(isinstance(leaf, Tensor | None) for leaf in pytree.tree_leaves(result)):
        return f"what it does after {op} depends on the values in a tensor"
    return None


class _Recorder(TorchDispatchMode):
    def __init__(self, recording: Recording, may_branch: bool) -> None:
        super().__init__()
        self._may_branch = may_branch
        self.recording, self._pool = recording, recording.pool
        self.saw_compiled_code = False
        self.obstacle: str | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would run a function uncompiled while this mode is active."""
        return True

    def allocate(self, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.saw_compiled_code = True
        with _disable_current_modes():  # The pool's own ops are no part of the step.
            return self._pool.empty_strided(size, stride, dtype)

    def add_kernel(self, kernel: inductor.Kernel, arguments: tuple[Any, ...]) -> None:
        tensors = _tensors_in(arguments)
        words = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
        is_large = any(self._pool.lends(x) and x.numel() > _MOST_ELEMENTS_FOR_ONE_THREAD for x in tensors)
        calls = self.recording.calls
        if all(isinstance(word, int) for word in words):
            calls = ops._step_add_kernel.default(
                self.recording.step, kernel.address, words, is_large or kernel.splits_a_sum
            )
        if not self._note_calls(calls, tensors):
            self.obstacle = "one of Inductor's kernels takes a float, or too many arguments"

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.obstacle or op is ops._step_add_kernel.default:
            return op(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A tensor subclass runs first, and the ops that it calls come here.
        if op in graph_ops().values():
            return self._run_prepared(op, args, kwargs)
        if op in graph_ops():
            out = self._in_pool(FAKES[op._opname](*args, **kwargs))
            self._run_prepared(graph_ops()[op], (out, *args), kwargs)
            return out
        return self._add_torch_call(op, args, kwargs, op(*args, **kwargs))

    def _run_prepared(self, op: Any, args: Any, kwargs: Any) -> None:
        ops._step_begin_op.default(self.recording.step)
        try:
            op(*args, **kwargs)
        finally:
            calls = ops._step_end_op.default(self.recording.step)
        if not self._note_calls(calls, _tensors_in((args, kwargs))):
            self._add_torch_call(op, args, kwargs, None)

    def _note_calls(self, calls: int, operands: list[Tensor]) -> bool:
        """Takes the number of calls that the step now has, and returns whether it has grown."""
        has_grown, self.recording.calls = calls > self.recording.calls, calls
        for tensor in operands:
            if not self._pool.lends(tensor):
                self.recording.keep_alive(tensor)
        return has_grown

    def _add_torch_call(self, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Returns the result, with any new tensors moved into the pool."""
        operands = _tensors_in((args, kwargs))
        if self._may_branch and op is torch.ops.aten._local_scalar_dense.default and isinstance(result, bool):
            args = (self._pool.lasting(args[0]),)
            self.recording.torch_calls.append(TorchCall(self.recording.calls, op, args, {}, [None], result))
            return result
        self.obstacle = _why_not_replayable(op, operands, result)
        if self.obstacle:
            return result
        addresses = {tensor.untyped_storage().data_ptr() for tensor in operands}
        leaves, structure = pytree.tree_flatten(result)
        is_new = [x is not None and x.untyped_storage().data_ptr() not in addresses for x in leaves]
        if op.namespace == "aten" and not op._schema.is_mutable and not any(is_new):
            return result  # A view moves no data.

        leaves = [self._in_pool(x).copy_(x) if new else x for x, new in zip(leaves, is_new, strict=True)]
        destinations = [self._pool.lasting(x) if new else None for x, new in zip(leaves, is_new, strict=True)]
        args, kwargs = pytree.tree_map_only(Tensor, self._pool.lasting, (args, kwargs))
        self.recording.torch_calls.append(TorchCall(self.recording.calls, op, args, kwargs, destinations))
        return pytree.tree_unflatten(leaves, structure)

    def _in_pool(self, like: Tensor) -> Tensor:
        return self._pool.empty_strided(like.shape, like.stride(), like.dtype)
