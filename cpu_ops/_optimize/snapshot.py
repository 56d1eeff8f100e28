"""Notices a change to a model, after which its recordings no longer hold. Dynamo's guards do that for a graph."""

import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from cpu_ops._prepack.packed_tensor import PackedTensor
from cpu_ops._replay import Replayer

_values_of = itertools.chain.from_iterable


class Snapshot:
    """The attributes, hooks and tensors of all modules. The values in a plain tensor are no part of it.

    Comparing takes a few microseconds for each layer, since all the loops are inside Python's built-in functions.

    Attributes:
        allows_replay: Whether a replay would leave out nothing that the model does.
        token: The context of the recordings that were made while it held.
    """

    def __init__(self, model: nn.Module, packages: tuple[str, ...], is_harmless: Callable[[Any], bool]) -> None:
        self.token = object()
        self._replayers: weakref.WeakSet[Replayer] = weakref.WeakSet()
        modules = list(model.modules())
        tensors = [*model.parameters(), *model.buffers()]
        packed = [x for x in tensors if isinstance(x, PackedTensor)]
        contents = [x._contents for x in packed]
        # A write to a packed weight's plain copy would go unnoticed.
        self._with_copies = [x for x in contents if x.has_plain_copy()]
        configs = {id(x.config): x.config for x in modules if hasattr(getattr(x, "config", None), "__dict__")}
        attributes = [vars(x) for x in (*modules, *configs.values(), *packed, *contents)]

        hooks = [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
        hooks += [part for x in modules for part in (x._forward_hooks, x._forward_pre_hooks)]
        # `==` is the faster way, but would compare two tensors by their values.
        self._by_value = [x for x in attributes if not _holds_tensors(x)]
        self._by_identity = [x for x in attributes if _holds_tensors(x)] + hooks
        self._by_identity += [part for x in modules for part in (x._parameters, x._buffers, x._modules)]
        self._plain = [x for x in tensors if not isinstance(x, PackedTensor)]

        self.allows_replay = (
            all(type(x).__module__.startswith(packages) and not x.training for x in modules)
            and all(map(is_harmless, _values_of(map(dict.values, hooks))))
            and not self._with_copies
        )
        self._copies = [dict(x) for x in self._by_value]
        self._objects = self._present_objects()
        self._addresses = list(map(Tensor.data_ptr, self._plain))

    def _present_objects(self) -> list[Any]:
        return list(_values_of(map(dict.values, filter(None, self._by_identity))))

    def holds(self) -> bool:
        if self._with_copies and self._with_copies[0].has_plain_copy():
            return True  # Replay stays off for as long as it has.
        objects = self._present_objects()
        if len(objects) != len(self._objects) or not all(map(operator.is_, objects, self._objects)):
            return False
        try:
            return self._by_value == self._copies and list(map(Tensor.data_ptr, self._plain)) == self._addresses
        except (RuntimeError, ValueError):  # An attribute has become a tensor or an array.
            return False

    def note(self, replayer: Replayer) -> None:
        """Takes a replayer that has been given `token` as a context."""
        self._replayers.add(replayer)

    def drop_recordings(self) -> None:
        for replayer in list(self._replayers):
            replayer.forget(self.token)


def _holds_tensors(attributes: dict[str, Any]) -> bool:
    return any(isinstance(x, Tensor) for x in attributes.values())
