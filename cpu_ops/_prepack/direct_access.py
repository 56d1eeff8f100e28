"""Makes it an error to reach for the memory of a prepacked weight, which has none. It would be a null pointer."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from cpu_ops._prepack.contents import HOW_TO_UNDO

_MESSAGE = f"a prepacked weight has no memory that could be accessed directly; {HOW_TO_UNDO}"


def forbid(weight: Tensor) -> None:
    if torch.__version__ < "2.14":
        torch._C._set_throw_on_mutable_data_ptr(weight)
        _forbid_lending_the_storage(type(weight))
    else:
        torch._C._set_storage_data_ptr_access_error_msg(weight.untyped_storage()._cdata, _MESSAGE)


@functools.cache  # The kernel stays registered for as long as the result lives.
def _forbid_lending_the_storage(cls: Any) -> torch.library.Library:
    """torch 2.13 can guard only writes. So no ordinary tensor may get the storage, through which it would read."""
    can_share = torch.ops.aten._has_compatible_shallow_copy_type.default

    def check(taker: Tensor, giver: Tensor) -> bool:
        """Torch asks this for `taker.data = giver`."""
        if isinstance(giver, cls) and not isinstance(taker, cls):
            raise RuntimeError(_MESSAGE)
        return can_share.decompose(taker, giver)

    def untyped_storage(self: Tensor) -> torch.UntypedStorage:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            raise RuntimeError(_MESSAGE)
        return Tensor.untyped_storage(self)

    cls.untyped_storage = untyped_storage
    library = torch.library.Library("aten", "IMPL")
    library.impl(can_share, check, "PythonTLSSnapshot")  # Only a call with a subclass has this key.
    return library
