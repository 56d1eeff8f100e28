"""`mode="reduce-overhead"`: replays a compiled graph, as that mode does with CUDA graphs on a GPU."""

import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from torch import Tensor

from cpu_ops._replay import Replayer


class ReplayedGraph:
    """Stands in for the function that Inductor has generated, which takes a list of tensors and sizes.

    Parameters, buffers and any tensors that the graph writes to are used in place, so a recording is for one set of
    them. All other tensors are copied.
    """

    def __init__(self, run: Callable[[list[Any]], Sequence[Any]], in_place: Collection[int]) -> None:
        self._run, self._in_place = run, frozenset(in_place)
        self._replayer = Replayer()
        self._watched: dict[Hashable, list[weakref.ref[Tensor]]] = {}

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        kept = [arguments[i] for i in self._in_place if isinstance(arguments[i], Tensor)]
        copied = [i for i, x in enumerate(arguments) if isinstance(x, Tensor) and i not in self._in_place]
        sizes = tuple(x for x in arguments if not isinstance(x, Tensor))
        if not all(isinstance(x, int | float | None) for x in sizes):
            return self._run(arguments)

        def run(inputs: Sequence[Tensor]) -> Sequence[Any]:
            replaced = dict(zip(copied, inputs, strict=True))
            return self._run([replaced.get(i, x) for i, x in enumerate(arguments)])

        return self._replayer.call(run, [arguments[i] for i in copied], self._context_of(kept), sizes)

    def _context_of(self, tensors: list[Tensor]) -> Hashable:
        """A recording keeps the memory of these tensors alive, so it is dropped along with the first of them."""
        context = tuple(map(Tensor.data_ptr, tensors))
        if context not in self._watched:

            def forget(_: Any) -> None:
                self._watched.pop(context, None)
                self._replayer.forget(context)

            self._watched[context] = [weakref.ref(x, forget) for x in tensors]
        return context
