"""Replays a whole call of a model: its compiled blocks, and the eager ops between them.

Nothing guards the eager code. So a recording is used only if all that the code could have depended on is as it was: the
arguments that are no tensors, the model's attributes, and each `bool(tensor)`. Code that reads a tensor's values in any
other way is not recorded.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils import _pytree as pytree

from cpu_ops._optimize.snapshot import Snapshot
from cpu_ops._replay import Replayer

_CONSTANTS = (bool, int, float, str, type(None))
_PASSED_THROUGH = object()

# These reach a tensor's values without the dispatcher, and so unseen by the recorder.
_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}

_watcher: contextvars.ContextVar["_Watcher | None"] = contextvars.ContextVar("cpu_ops_watcher", default=None)


class _Watcher(TorchFunctionMode):
    saw_a_read = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_a_read |= func in _READS
        return func(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = _watcher.set(self)
        try:
            with self:
                yield
        finally:
            _watcher.reset(token)


def unwatched() -> contextlib.AbstractContextManager[Any]:
    """For compiled code, which reads no values. Dynamo would compile it again for the watcher."""
    return _pop_mode_temporarily() if _watcher.get() else contextlib.nullcontext()


class WholeCalls:
    def __init__(self, model: nn.Module, packages: tuple[str, ...], is_harmless: Callable[[Any], bool]) -> None:
        """Replay is only for a model whose modules all come from `packages`, and whose hooks are all harmless."""
        self._model, self._packages, self._is_harmless = model, packages, is_harmless
        self._snapshot: Snapshot | None = None

    def call(
        self,
        function: Callable[[Any], Any],
        arguments: Any,
        replayer: Replayer,
        passed_through: Any = _PASSED_THROUGH,
        is_repeatable: Callable[[], bool] = lambda: True,
    ) -> Any:
        """Returns function(arguments).

        Args:
            passed_through: An object that may be among the arguments and the results, such as a cache.
            is_repeatable: Says, after a call, whether it has depended on nothing else.
        """
        leaves, structure = pytree.tree_flatten(arguments)
        tensors = [x for x in leaves if type(x) is Tensor]
        others = [_PASSED_THROUGH if x is passed_through else Tensor if type(x) is Tensor else x for x in leaves]
        snapshot = self._valid_snapshot()
        if not snapshot.allows_replay or torch.is_autocast_enabled("cpu") or torch._C._len_torch_function_stack():
            return function(arguments)
        if not all(x is Tensor or x is _PASSED_THROUGH or isinstance(x, _CONSTANTS) for x in others):
            return function(arguments)
        watcher = _Watcher()
        returned: list[Any] = []

        def run(inputs: Sequence[Tensor]) -> list[Any]:
            given = iter(inputs)
            tree = pytree.tree_unflatten([next(given) if type(x) is Tensor else x for x in leaves], structure)
            with watcher.watching() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext():
                results, shape = pytree.tree_flatten(function(tree), is_leaf=lambda x: x is passed_through)
            returned[:] = [_PASSED_THROUGH if x is passed_through else x for x in results]
            return [shape, *returned]

        def why_not() -> str | None:
            if not all(x is _PASSED_THROUGH or isinstance(x, (Tensor, *_CONSTANTS)) for x in returned):
                return "it returns an object"
            is_same = not watcher.saw_a_read and is_repeatable() and snapshot.holds()
            return None if is_same else "its Python reads or changes values that a recording would not follow"

        shape, *results = replayer.call(run, tensors, snapshot.token, (structure, *others), why_not)
        snapshot.note(replayer)
        return pytree.tree_unflatten([passed_through if x is _PASSED_THROUGH else x for x in results], shape)

    def _valid_snapshot(self) -> Snapshot:
        snapshot = self._snapshot
        if snapshot is None or not snapshot.holds():
            if snapshot:
                snapshot.drop_recordings()
            snapshot = self._snapshot = Snapshot(self._model, self._packages, self._is_harmless)
        return snapshot
