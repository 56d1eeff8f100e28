"""The tensor subclass that `prepack` puts in the place of a layer's weight."""

import contextlib
import copy
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._ops import HigherOrderOperator
from torch.utils._pytree import tree_leaves, tree_map_only

from cpu_ops._prepack import direct_access
from cpu_ops._prepack.contents import HOW_TO_UNDO, Contents, TracedContents, pack_as
from cpu_ops._prepack.linear import try_linear
from cpu_ops._providers import NATIVE
from cpu_ops._runtime.library import FLOAT_DTYPES
from cpu_ops._weights.formats.blocks import BlockFormat, UnpackedBlockFormat
from cpu_ops._weights.formats.floating import FloatFormat
from cpu_ops._weights.packed_weight import PackedWeight

aten = torch.ops.aten

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_packable(weight: Tensor) -> bool:
    """Whether a `PackedTensor` can stand for this tensor."""
    is_ordinary = type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided and not weight.is_nested
    return is_ordinary and weight.is_cpu and weight.dim() == 2 and weight.dtype in FLOAT_DTYPES


def _never_traced(function: _Function) -> _Function:
    """Keeps Dynamo from compiling a function that runs eagerly between two graphs, and all that it calls.

    Unlike `torch.compiler.disable`, this adds no wrapper to each call, and does not import Dynamo.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def _on_plain_copy(name: str) -> Any:
    """Redirects a method that reads the tensor's memory directly, and so never reaches `__torch_dispatch__`."""

    @_never_traced
    def method(self: "PackedTensor", *args: Any, **kwargs: Any) -> Any:
        plain = self._plain.requires_grad_(self.requires_grad)
        result = getattr(plain, name)(*args, **kwargs)
        return self if result is plain else result

    return method


def _address_of_plain_copy(name: str) -> Any:
    @_never_traced
    def method(self: "PackedTensor") -> int:
        if isinstance(self._contents, TracedContents):
            return 0  # The compiler's stand-in has no memory. A fake tensor gives this answer too.
        warnings.warn(
            f"{name}() needs a prepacked weight to stay unpacked, which is slower; call cpu_ops.prepack again later",
            stacklevel=2,
        )
        self._contents.keep_plain()
        return getattr(self._plain, name)()

    return method


class PackedTensor(Tensor):
    """Behaves as the plain weight. `F.linear` and embedding look-ups read the packed buffer, and all else a plain copy.

    It is always contiguous. Its own storage has no memory; contents.py explains how views and writes work.
    """

    _contents: Contents

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Returns an ordinary `nn.Parameter` for ordinary data. Use `of` or `wrap` to make a `PackedTensor`.

        Libraries such as accelerate replace a parameter with `type(parameter)(values, requires_grad=...)`.
        """
        return nn.Parameter(data, requires_grad)

    @staticmethod
    def wrap(contents: Contents, shape: Any, dtype: torch.dtype) -> "PackedTensor":
        self: Any = Tensor._make_wrapper_subclass(PackedTensor, shape, dtype=dtype, device=torch.device("cpu"))
        self._contents = contents
        if not isinstance(contents, TracedContents):
            direct_access.forbid(self)
        return self

    @staticmethod
    def of(plain: Tensor, block_type: str | None = None) -> "PackedTensor":
        """Packs a copy of `plain`, and quantises it if there is a type."""
        return PackedTensor.wrap(Contents(pack_as(plain, block_type), block_type), plain.shape, plain.dtype)

    @_never_traced
    def repack(self, block_type: str | None = None) -> None:
        """Packs a weight that has had to stay plain, or is to get another type. Its aliases keep the old values."""
        block_type = block_type or self._block_type
        if self._contents.follows_a_plain_copy() or block_type != self._block_type:
            self._hold(self._packed_anew(self._plain, block_type))

    def _hold(self, contents: Contents) -> None:
        self._contents = contents
        Contents.changes += 1

    def _packed_anew(self, plain: Tensor, block_type: str | None) -> Contents:
        return Contents(pack_as(plain, block_type, self._contents.settle() if block_type else None), block_type)

    @property
    @_never_traced
    def _block_type(self) -> str | None:
        return self._contents.block_type

    @property
    @_never_traced
    def _plain(self) -> Tensor:
        return self._contents.plain()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor(shape={list(self.shape)}, dtype={self.dtype})"

    # Running ops

    @classmethod
    @_never_traced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Another subclass, or a higher-order op such as `torch.cond`, has its own rules, and none for this class.
        if isinstance(func, HigherOrderOperator) or (len(types) > 1 and set(types) - {cls, Tensor}):
            # So give it a view, which is an ordinary tensor on the plain copy that autograd still links to the weight.
            args, kwargs = tree_map_only(cls, lambda x: x.view_as(x), (args, kwargs))
            return func(*args, **kwargs)
        if func in (F.linear, aten.linear.default) and (result := _linear(*args, **kwargs)) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    @_never_traced
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, cls):
            if func in (aten.detach.default, aten.alias.default):
                with torch.inference_mode(first.is_inference()):
                    return cls.wrap(first._contents, first.shape, first.dtype)
            if func is aten.embedding.default and isinstance(weight := first._contents.settle(), PackedWeight):
                return weight._rows(args[1].flatten()).view(*args[1].shape, first.shape[1])
            if torch.Tag.inplace_view in func.tags:
                return first._change_view(func, args[1:], kwargs)
            if func.is_view and isinstance(first._contents, TracedContents):
                _refuse_graph_that_returns_a_view()
        result = _run_on_plain_copies(func, args, kwargs)
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, cls):
                tensor._contents.settle()  # Frees the plain copy, unless the result is a view of it.
        return result

    def _change_view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Runs an op such as `t_` or `set_`, which changes a tensor's strides or storage, and writes no element."""
        plain = self._plain
        func(plain, *args, **kwargs)
        _check_shape(self, plain)
        self._hold(Contents(plain.contiguous(), self._block_type, self._contents))
        return self

    @property
    @_never_traced
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    @_never_traced
    def data(self, value: Tensor) -> None:
        """As for a plain tensor, the weight now shares `value`'s memory, and its old aliases keep the old values."""
        if not isinstance(value, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        if isinstance(value, PackedTensor):
            contents = value._contents
        elif is_packable(value) and sys._getframe(1).f_code is nn.Module._apply.__code__:
            # `Module.to`, `.half` and the like drop `value` at once, so no alias remains and packing need not wait.
            contents = self._packed_anew(value, self._block_type)
        elif is_packable(value):
            contents = Contents(value.detach().contiguous(), self._block_type, self._contents)
        else:
            self._become_plain(value.detach())
            return
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            with torch.inference_mode(self.is_inference()):
                Tensor.data.__set__(self, PackedTensor.wrap(contents, value.shape, value.dtype))  # type: ignore[attr-defined]
        self._hold(contents)

    def _become_plain(self, plain: Tensor) -> None:
        """Turns this very object into an ordinary tensor, so that layers that share it stay tied."""
        plain = self._like_self(plain)
        vars(plain).update(self._user_attributes())
        try:
            torch.utils.swap_tensors(self, plain)
            Contents.changes += 1
        except RuntimeError as error:
            raise RuntimeError(
                f"a prepacked weight that is in use elsewhere cannot become {plain.dtype} {list(plain.shape)}; "
                f"{HOW_TO_UNDO}"
            ) from error

    # Direct access to memory

    as_subclass = _on_plain_copy("as_subclass")
    numpy = _on_plain_copy("numpy")
    tolist = _on_plain_copy("tolist")
    apply_ = _on_plain_copy("apply_")
    map_ = _on_plain_copy("map_")
    map2_ = _on_plain_copy("map2_")
    share_memory_ = _on_plain_copy("share_memory_")
    is_shared = _on_plain_copy("is_shared")
    __dlpack__ = _on_plain_copy("__dlpack__")
    data_ptr = _address_of_plain_copy("data_ptr")
    const_data_ptr = _address_of_plain_copy("const_data_ptr")

    # Copying and saving

    def _like_self(self, tensor: Tensor) -> Tensor:
        """Makes `tensor` a parameter if this is one, with the same `requires_grad`."""
        if isinstance(self, nn.Parameter):
            return nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)

    def _user_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_contents", "_is_param")}

    @_never_traced
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self._block_type and isinstance(weight := self._contents.settle(), PackedWeight):
            # Quantising the values again might change them.
            contents = Contents(weight._with_data(weight._data.clone()), self._block_type)
            twin = self._like_self(PackedTensor.wrap(contents, self.shape, self.dtype))
        else:
            twin = self._like_self(PackedTensor.of(self.detach().clone(), self._block_type))
        if not isinstance(self, nn.Parameter):  # Torch copies the attributes of a tensor, but not those of a parameter.
            vars(twin).update(copy.deepcopy(self._user_attributes(), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._block_type:
            options = (isinstance(self, nn.Parameter), self.requires_grad, self._user_attributes())
            return restore_quantized, (self._contents.settle(), *options)
        plain = self._like_self(self._plain)
        vars(plain).update(self._user_attributes())
        return plain.__reduce_ex__(protocol)

    # Compiling. A graph takes the inner tensor `_data` as an input, and is compiled again if `_provider` changes.
    # `_data` is named as in `PackedWeight`, and has nothing to do with torch's `.data` above.

    @property
    @_never_traced
    def _data(self) -> Tensor:
        """The packed buffer, or the plain copy while there is none."""
        weight = self._contents.settle()
        return weight._data if isinstance(weight, PackedWeight) else weight

    @property
    @_never_traced
    def _provider(self) -> str | None:
        """Whose kernels `_data` was packed for, such as "native", or None if `_data` is the plain copy."""
        weight = self._contents.settle()
        return weight._format.provider if isinstance(weight, PackedWeight) else None

    @property
    @_never_traced
    def _blocks(self) -> Tensor:
        """What a quantised weight is in an exported program."""
        weight: Any = self._contents.settle()
        return weight._format.blocks(weight._data)[0]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        # `ExportedProgram.run_decompositions` keeps the tensors that are named here, and users save them, so it must
        # get no ISA's layout. A compilation needs the packed buffer. Only the caller's module tells the two apart.
        is_saved = sys._getframe(1).f_globals.get("__name__", "").endswith(".subclass_parametrization")
        name = "_data" if not is_saved else "_blocks" if self._block_type else "_plain"
        return [name], (self._provider, self.dtype, self._block_type)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], metadata: Any, shape: Any, strides: Any) -> Tensor:
        if "_plain" in tensors:
            return tensors["_plain"]
        (provider, dtype, block_type), (n, k) = metadata, shape
        if "_blocks" in tensors:
            unpacked = PackedWeight(UnpackedBlockFormat(n, k, dtype, NATIVE, block_type, True), tensors["_blocks"])
            return PackedTensor.wrap(TracedContents(unpacked, block_type), shape, dtype)
        data = tensors["_data"]
        # A graph returns a weight's `.data` or `.detach()` as its buffer. The result must share the weight's contents.
        if owner := Contents.owning(data):
            return PackedTensor.wrap(owner, shape, dtype)
        kind = Contents if type(data) is Tensor and data.is_cpu else TracedContents
        format = BlockFormat.of(shape, dtype, block_type) if block_type else FloatFormat(n, k, dtype, provider)
        weight = data if provider is None else PackedWeight(format, data)
        return PackedTensor.wrap(kind(weight, block_type), shape, dtype)

    def _stable_hash_for_caching(self) -> str:
        return repr((self._provider, self._block_type, self.dtype, self.shape, self._data.shape, self.requires_grad))


# The pickle of a quantised weight names this function, so it must stay importable from here.
def restore_quantized(weight: Any, is_parameter: bool, requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
    tensor: Tensor = PackedTensor.wrap(Contents(weight, weight._format.type_name), weight.shape, weight.dtype)
    tensor = nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _refuse_graph_that_returns_a_view() -> None:
    """In a graph, a view is of a temporary copy. So Dynamo must run the function uncompiled."""
    from torch._dynamo import exc, symbolic_convert

    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    for output in tracer.output.graph.find_nodes(op="output") if tracer else ():
        values = (node.meta.get("example_value") for node in output.all_input_nodes)
        if any(isinstance(getattr(value, "_base", None), PackedTensor) for value in values):
            raise exc.SkipFrame(f"a compiled function cannot return a view of a prepacked weight; {HOW_TO_UNDO}")


def _check_shape(weight: PackedTensor, plain: Tensor) -> None:
    if plain.shape != weight.shape:
        raise ValueError(
            f"a prepacked weight of {list(weight.shape)} cannot become {list(plain.shape)} in place; {HOW_TO_UNDO}"
        )


def _run_on_plain_copies(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written = _written(func, args, kwargs)
    with contextlib.ExitStack() as stack:
        plain = {id(x): stack.enter_context(x._contents.writing()) for x in written}
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, PackedTensor) and id(x) not in plain:
                plain[id(x)] = x._plain
        plain_args, plain_kwargs = tree_map_only(PackedTensor, lambda x: plain[id(x)], (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
    for weight in written:
        _check_shape(weight, plain[id(weight)])
    originals = {id(plain[id(weight)]): weight for weight in written}
    return tree_map_only(Tensor, lambda x: originals.get(id(x), x), result) if written else result


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[PackedTensor]:
    """The prepacked weights that an op writes to, according to its schema."""
    formals = func._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    targets = [given.get(formal.name) for formal in formals if formal.alias_info and formal.alias_info.is_write]
    return [x for x in tree_leaves(targets) if isinstance(x, PackedTensor)]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Takes the arguments of `F.linear`."""
    if not isinstance(weight, PackedTensor) or isinstance(input, PackedTensor) or isinstance(bias, PackedTensor):
        return None
    return try_linear(input, weight, weight._contents, bias)
