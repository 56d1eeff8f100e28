"""The values of a prepacked weight: a packed buffer and, while other code holds one, a plain copy.

PyTorch expects a parameter to have memory. Views, `state_dict` values and NumPy arrays all share it, and a write
through any of them changes the parameter. A packed buffer cannot be shared like that, so such code gets an alias of one
plain copy. The weight keeps track of that copy, and is in one of three states:

    packed     There is no plain copy. This is the steady state.
    watched    There is a plain copy, and nothing has written to it, so the packed buffer is still right.
    plain      Something may have written to the copy. The packed buffer is dropped, and layers run on the kernel for
               plain weights, which gives the same bits. A quantised weight would not, so it keeps its buffer, and each
               use compares the two and quantises the rows that differ.

When the last alias is gone, the next use packs the copy if need be, and frees it. A plain weight is also packed and
watched again if its only aliases are tensors that we made, such as `state_dict` values, since those keep no pointer.

To notice writes, the copy's storage is marked copy-on-write. Torch removes that mark whenever it hands out a writable
pointer, so this also catches writes through `.data`, NumPy and DLPack, which a version counter would miss. No data is
ever copied for it, since the storage has no other owner.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _disable_current_modes

from cpu_ops._weights.formats.blocks import BlockFormat
from cpu_ops._weights.packed_weight import PackedWeight, pack

HOW_TO_UNDO = "to undo cpu_ops.prepack, call module.load_state_dict(module.state_dict(), assign=True)"

# Threads may run one model side by side, and any of them may change a weight's state.
_lock = threading.RLock()

# Each weight's contents, by the id of its packed buffer.
_owners: "weakref.WeakValueDictionary[int, Contents]" = weakref.WeakValueDictionary()

# Without aliases, the copy's storage has two owners: the copy, and the Python object through which we ask.
_OWN_REFERENCES = 2


@contextlib.contextmanager
def _changing_state() -> Iterator[None]:
    """What is made here outlives the caller's modes, so it must not be fake, wrapped or an inference tensor."""
    with _lock, _disable_current_modes(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
        try:
            yield
        finally:
            Contents.changes += 1


def _alias(tensor: Tensor) -> Tensor:
    """A tensor on the same memory. Unlike a view, it holds no reference to `tensor` and is no inference tensor."""
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def pack_as(plain: Tensor, block_type: str | None, before: PackedWeight | Tensor | None = None) -> PackedWeight:
    """Packs a copy of `plain`, and quantises it if there is a type.

    Quantising values a second time changes them. So a row that has its values in `before` keeps its blocks.
    """
    if not block_type:
        return pack(plain)
    format = before._format if isinstance(before, PackedWeight) and before.shape == plain.shape else None
    if not (isinstance(before, PackedWeight) and isinstance(format, BlockFormat) and format.type_name == block_type):
        return PackedWeight(*BlockFormat.quantize(plain, block_type))
    is_changed = (before.unpack().to(plain.dtype) != plain).any(1)
    if before.dtype == plain.dtype and not is_changed.any():
        return before
    blocks, _ = format.blocks(before._data)
    if is_changed.any():
        changed, data = BlockFormat.quantize(plain[is_changed], block_type)
        blocks[is_changed] = changed.blocks(data)[0]
    return PackedWeight(*BlockFormat.pack(blocks, None, block_type, plain.shape[1], True, plain.dtype))


class Contents:
    """Shared by a prepacked weight and its `.data` and `.detach()`, as a storage is by plain tensors."""

    changes = 0  # Rises whenever any weight may have changed its state, or its contents.

    def __init__(self, weight: PackedWeight | Tensor, block_type: str | None, before: "Contents | None" = None) -> None:
        """A plain `weight` is not copied, so later writes to it are seen.

        New values are quantised to `block_type`. They replace those of `before`, and may be the same.
        """
        self.block_type = block_type
        self._packed: PackedWeight | None = before._packed if before and block_type else None
        self._plain: Tensor | None = None
        self._aliases: list[weakref.ref[Tensor]] = []
        self._stays_plain = False
        self._owns_memory = False  # Memory from elsewhere, such as a mapped file, cannot be marked copy-on-write.
        if isinstance(weight, PackedWeight):
            self._set_packed(weight)
        else:
            with _changing_state():
                self._plain = _alias(weight)
            # Such memory has an owner that torch does not count, such as a NumPy array, which may still write to it.
            self._stays_plain = not weight.untyped_storage().resizable()

    @staticmethod
    def owning(data: Tensor) -> "Contents | None":
        """The contents whose packed buffer is this very tensor, if any."""
        owner = _owners.get(id(data))
        return owner if owner and owner._packed and owner._packed._data is data else None

    def settle(self) -> PackedWeight | Tensor:
        """Packs or frees the plain copy if its aliases now allow that. Returns what `linear` should read."""
        packed = self._packed
        if self._plain is None and packed is not None:
            return packed
        with _changing_state():
            if self._plain is not None:
                self._repack_or_free(self._plain)
            return self._packed or self._plain  # type: ignore[return-value]

    def plain(self) -> Tensor:
        """A new alias of the plain copy. Writes to it change the weight."""
        with _changing_state():
            if self._plain is None:
                assert self._packed is not None
                self._plain, self._owns_memory = self._packed.unpack(), True
                self._watch(self._plain)
            alias = _alias(self._plain)
            self._aliases = [*(other for other in self._aliases if other() is not None), weakref.ref(alias)]
            return alias

    @contextlib.contextmanager
    def writing(self) -> Iterator[Tensor]:
        """The plain copy for one op to write to. An op keeps no pointer, so the weight is packed again at once."""
        plain = self.plain()
        was_watched = self._is_watched()
        yield plain
        if was_watched and self._plain is not None:
            with _changing_state():
                self._take_writes(self._plain)
                self._pack_and_watch(self._plain)

    def keep_plain(self) -> None:
        """Never frees the plain copy, for a caller that takes its address and holds no reference to it."""
        self._stays_plain = True

    def has_plain_copy(self) -> bool:
        self.settle()
        return self._plain is not None

    def follows_a_plain_copy(self) -> bool:
        """Whether a plain copy may be written to unnoticed, so that every use must read it."""
        return self.has_plain_copy() and not self._is_watched()

    def _is_watched(self) -> bool:
        return self._plain is not None and torch._C._is_cow_tensor(self._plain)  # type: ignore[attr-defined]

    @staticmethod
    def _watch(plain: Tensor) -> None:
        torch._lazy_clone(plain)  # Marks the storage of `plain` too. The clone itself is not needed.

    def _set_packed(self, packed: PackedWeight) -> None:
        self._packed = packed
        _owners[id(packed._data)] = self

    def _take_writes(self, plain: Tensor) -> None:
        if self.block_type:
            self._set_packed(pack_as(plain, self.block_type, self._packed))
        else:
            self._packed = None  # Frees the old buffer before a new one is made.

    def _pack_and_watch(self, plain: Tensor) -> None:
        self._set_packed(self._packed or pack(plain))
        self._watch(plain)

    def _repack_or_free(self, plain: Tensor) -> None:
        """Takes the first of the states packed, watched and plain that the remaining aliases allow."""
        if not (is_watched := self._is_watched()):
            self._take_writes(plain)
        storage = plain.untyped_storage()
        if self._stays_plain or storage.is_shared():  # Another process may map shared memory without our knowing.
            return
        aliases = torch._C._storage_Use_Count(storage._cdata) - _OWN_REFERENCES
        if aliases == 0:
            self._set_packed(self._packed or pack(plain))
            self._plain = None
        elif not is_watched and self._owns_memory and aliases == self._count_idle_aliases():
            self._pack_and_watch(plain)

    def _count_idle_aliases(self) -> int:
        """Counts the aliases that we made, and that nothing but Python refers to. A DLPack capsule would."""
        aliases: list[Any] = [reference() for reference in self._aliases]
        return sum(alias is not None and alias._use_count() == 1 for alias in aliases)


class TracedContents(Contents):
    """The contents of the stand-in for a prepacked weight that the compiler traces with. Its state is fixed."""

    def __init__(self, weight: PackedWeight | Tensor, block_type: str | None) -> None:
        self._weight, self.block_type = weight, block_type

    def settle(self) -> PackedWeight | Tensor:
        return self._weight

    def plain(self) -> Tensor:
        if not isinstance(self._weight, PackedWeight):
            return self._weight
        plain = self._weight.unpack()
        if isinstance(plain, FunctionalTensor):
            # A write to a view of this temporary would not reach the weight. This makes tracing it an error.
            torch._freeze_functional_tensor(plain.elem)  # type: ignore[attr-defined]
        return plain

    @contextlib.contextmanager
    def writing(self) -> Iterator[Tensor]:
        if not isinstance(self._weight, PackedWeight):
            yield self._weight
            return
        plain = self._weight.unpack()
        yield plain
        provider = self._weight._format.provider
        packed = pack_as(plain, self.block_type) if self.block_type else pack(plain, provider=provider)
        self._weight._data.set_(packed._data)  # type: ignore[call-overload]
