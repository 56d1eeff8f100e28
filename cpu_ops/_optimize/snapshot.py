"""Notices a change to a model, after which its recordings no longer hold. Dynamo's guards do that for a graph."""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.utils.hooks import RemovableHandle

from cpu_ops._prepack.contents import Contents
from cpu_ops._prepack.packed_tensor import PackedTensor
from cpu_ops._replay import Replayer

_STANDARD_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"}


def _values_of(dictionaries: Iterable[dict[Any, Any]]) -> Iterable[Any]:
    return itertools.chain.from_iterable(map(dict.values, dictionaries))


class _Objects:
    """Remembers which objects some dictionaries hold. It compares by identity, since `==` would read tensors."""

    def __init__(self, dictionaries: list[dict[Any, Any]]) -> None:
        self._dictionaries, self.objects = dictionaries, list(_values_of(dictionaries))

    def holds(self) -> bool:
        present = list(_values_of(self._dictionaries))
        return len(present) == len(self.objects) and all(map(operator.is_, present, self.objects))


class Snapshot:
    """The attributes, hooks and tensors of all modules. The values in a plain tensor are no part of it.

    It is compared at each step of `generate`, after the weights have pushed everything else out of the CPU's caches. So
    it reads as few objects as it can, and leaves its loops to Python's built-in functions. Dynamo's `dict_version`
    would be quicker, but the watchers that it rests on miss writes to attributes in Python 3.13.0.

    Attributes:
        allows_replay: Whether a replay would leave out nothing that the model does.
        token: The context of the recordings that were made while it held.
    """

    def __init__(self, model: nn.Module, packages: tuple[str, ...], is_harmless: Callable[[Any], bool]) -> None:
        self.token = object()
        self._replayers: weakref.WeakSet[Replayer] = weakref.WeakSet()
        modules, tensors = list(model.modules()), [*model.parameters(), *model.buffers()]
        packed = [x for x in tensors if isinstance(x, PackedTensor)]
        self._with_copy = next((x._contents for x in packed if x._contents.has_plain_copy()), None)

        hooks = [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
        self._hooks = _Objects(hooks + [part for x in modules for part in (x._forward_hooks, x._forward_pre_hooks)])
        self._packed = _Objects([vars(part) for x in packed for part in (x, x._contents)])
        self._packed_tensors = packed
        self._counters = _counters()
        self._members = _Objects([part for x in modules for part in (x._parameters, x._buffers, x._modules) if part])
        self._plain = [x for x in tensors if not isinstance(x, PackedTensor)]
        self._addresses = list(map(Tensor.data_ptr, self._plain))

        configs = {id(x.config): x.config for x in modules if hasattr(getattr(x, "config", None), "__dict__")}
        self._attributes = [vars(x) for x in (*modules, *configs.values())]
        self._counts = list(map(len, self._attributes))
        # A linear layer's `forward` reads only its parameters.
        owners = [vars(x) for x in (*modules, *configs.values()) if type(x) is not nn.Linear]
        named = [(owner, name) for owner in owners for name in owner if name not in _STANDARD_ATTRIBUTES]
        self._owners, self._names = zip(*named, strict=True)
        self._values = list(map(dict.get, self._owners, self._names))

        self.allows_replay = (
            all(type(x).__module__.startswith(packages) and not x.training for x in modules)
            and all(map(is_harmless, self._hooks.objects))
            and not self._with_copy  # A write to a packed weight's plain copy would go unnoticed.
        )

    def holds(self) -> bool:
        if self._with_copy:
            return self._with_copy.has_plain_copy()  # Replay stays off for as long as it has.
        if (counters := _counters()) != self._counters or not self.allows_replay:
            are_packed = all(isinstance(x, PackedTensor) for x in self._packed_tensors)
            if not (are_packed and self._hooks.holds() and self._packed.holds()):
                return False
            self._counters = counters
        return (
            list(map(len, self._attributes)) == self._counts
            and all(map(operator.is_, map(dict.get, self._owners, self._names), self._values))
            and self._members.holds()
            and list(map(Tensor.data_ptr, self._plain)) == self._addresses
        )

    def note(self, replayer: Replayer) -> None:
        """Takes a replayer that has been given `token` as a context."""
        self._replayers.add(replayer)

    def drop_recordings(self) -> None:
        for replayer in list(self._replayers):
            replayer.forget(self.token)


def _counters() -> tuple[int, int]:
    """While these stand still, no model in the process has got a hook, and no packed weight has changed."""
    return RemovableHandle.next_id, Contents.changes
