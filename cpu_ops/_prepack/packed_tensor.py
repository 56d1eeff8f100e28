"""A packed weight that passes for the plain tensor, for `prepack`."""

import sys
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from cpu_ops._ops.linear import linear
from cpu_ops._ops.pack import pack_weight
from cpu_ops._runtime.library import FLOAT_DTYPES
from cpu_ops._weights.formats.floating import FloatFormat
from cpu_ops._weights.packed_weight import PackedWeight

aten = torch.ops.aten

# The plain copies that a state_dict holds, by the id of the packed tensor.
_saved: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class PackedTensor(Tensor):
    """`F.linear` and embedding look-ups read the packed form. Other ops get a plain copy, and writes pack it again."""

    _data: Tensor
    _provider: str

    @staticmethod
    def __new__(cls: Any, data: Tensor, provider: str, shape: Any, dtype: torch.dtype) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=data.device)

    def __init__(self, data: Tensor, provider: str, shape: Any, dtype: torch.dtype) -> None:
        self._data = data
        self._provider = provider

    @staticmethod
    def of(weight: PackedWeight) -> "PackedTensor":
        return PackedTensor(weight._data, weight._format.provider, weight.shape, weight.dtype)

    def packed(self) -> PackedWeight:
        return PackedWeight(FloatFormat(self.shape[0], self.shape[1], self.dtype, self._provider), self._data)

    def unpack_once(self, among: Iterable[Any]) -> Tensor:
        """A plain copy, or the one that `among` has already, so that tied weights stay tied."""
        plain = _saved.get(id(self))
        if plain is None or not any(plain is other for other in among):
            plain = _saved[id(self)] = self._plain
        return plain

    @property
    def _plain(self) -> Tensor:
        return self.packed().unpack()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        # A decomposed export keeps what it gets here, and users save that. Only its module tells it from a compilation.
        is_kept = sys._getframe(1).f_globals.get("__name__", "").endswith(".subclass_parametrization")
        return ["_plain" if is_kept else "_data"], (self._provider, self.dtype)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> Tensor:
        if "_plain" in tensors:
            return tensors["_plain"]
        return PackedTensor(tensors["_data"], context[0], shape, context[1])

    def _stable_hash_for_caching(self) -> str:
        return repr((self._provider, self.dtype, self.shape, self._data.shape, self.requires_grad))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not torch.compiler.is_exporting():
            result = _linear(*args, **kwargs or {})
            if result is not None:
                return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func in (aten.detach.default, aten.alias.default):
            with torch.inference_mode(first.is_inference()):
                return cls.of(first.packed())
        if func is aten.embedding.default and isinstance(first, cls):
            return first.packed()._rows(args[1].flatten()).view(*args[1].shape, first.shape[1])

        plain = {id(x): x._plain for x in tree_leaves((args, kwargs)) if isinstance(x, cls)}
        plain_args, plain_kwargs = tree_map_only(cls, lambda x: plain[id(x)], (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        for written in _written(func, args, kwargs):
            written._store(plain[id(written)])
            result = written if result is plain[id(written)] else result
        # This is how Module.to() converts. A traced graph would pack on every call.
        if func is aten._to_copy.default and type(result) is Tensor and result.is_cpu and result.dtype in FLOAT_DTYPES:
            return cls.of(pack_weight(result))
        return result

    def _store(self, plain: Tensor) -> None:
        if plain.shape != self.shape:
            raise ValueError(f"a prepacked weight of {list(self.shape)} cannot become {list(plain.shape)} in place")
        weight = pack_weight(plain)
        if weight._format.provider != self._provider:
            raise ValueError(
                f"this weight was packed for {self._provider}, but the provider is now {weight._format.provider}"
            )
        self._data.set_(weight._data)  # type: ignore[call-overload]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, plain: Tensor) -> None:
        if (plain.shape, plain.dtype, plain.device) == (self.shape, self.dtype, self.device):
            self._store(plain._plain if isinstance(plain, PackedTensor) else plain)
        else:
            torch.utils.swap_tensors(self, self._like_self(plain.detach()))

    def __setitem__(self, index: Any, value: Any) -> None:
        plain = self._plain
        plain[index] = value
        self.copy_(plain)

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain.numpy(force=force)

    def tolist(self) -> list[Any]:
        return self._plain.tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor(shape={list(self.shape)}, dtype={self.dtype})"

    def _like_self(self, tensor: Tensor) -> Tensor:
        return nn.Parameter(tensor, self.requires_grad) if isinstance(self, nn.Parameter) else tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._like_self(PackedTensor.of(pack_weight(self._plain)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_self(self._plain).__reduce_ex__(protocol)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[PackedTensor]:
    formals = func._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    targets = [given.get(formal.name) for formal in formals if formal.alias_info and formal.alias_info.is_write]
    return [x for x in tree_leaves(targets) if isinstance(x, PackedTensor)]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """None if the call is for torch to make."""
    if not isinstance(weight, PackedTensor) or isinstance(input, PackedTensor):
        return None
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (input, weight, bias)):
        if not torch.compiler.is_compiling():
            warnings.warn(
                "a gradient is needed, so a prepacked weight is unpacked on every call; use torch.inference_mode()",
                stacklevel=3,
            )
        return None
    if torch.is_autocast_enabled("cpu"):
        return linear(input.to(weight.dtype), weight.packed(), bias).to(torch.get_autocast_dtype("cpu"))
    return linear(input, weight.packed(), bias)
