"""Makes the end of a decoder's graph compute only the rows that will be read.

In a prefill, only the last row of each request gives logits. The others matter up to the last write to a KV cache or a
recurrent state. All after that is the graph's tail: most of the last layer, and every layer that borrows its cache.

    all rows ── head ── gather ── tail, on the read rows ── scatter among zeros ── output

`cpu_ops._ops.attention.note_read_rows` tells the graph which rows those are. A row's bits do not depend on its batch,
so the read rows stay as they were.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_leaves

from cpu_ops._runtime.library import ops
from inductor_lowerings._fx import internals
from inductor_lowerings._fx.graph import CONVERT, RESHAPES, arguments, aten, calls, equal, insert, is_call, log, value

# These treat each row alone, as all pointwise ops and reductions do, if their result still has the axis of rows.
_ROW_WISE = {
    *(operator.getitem, CONVERT, *RESHAPES, aten.permute.default, aten.expand.default, aten.unsqueeze.default),
    *(aten.squeeze.dim, aten.squeeze.dims, aten.view.dtype, aten.slice.Tensor, aten.select.int, aten.split.Tensor),
    *(aten.split_with_sizes.default, aten.unbind.int, aten.cat.default, aten.copy.default, aten.embedding.default),
    *(ops._linear.default, ops._batched_linear.default, ops._moe.default, ops._route.default, ops._top_k.default),
    ops._all_reduce.default,
}
_ROW_WISE_TAGS = {torch.Tag.pointwise, torch.Tag.reduction}


def skip_unread_rows(graph: Graph) -> None:
    notes = list(calls(graph, ops._note_read_rows.default))
    if not notes:
        return
    first = arguments(notes[0])
    rows = _Rows(first["tokens"], first["read_rows"])
    tail = _find_tail(graph, rows)
    for node in (node for node in list(graph.nodes) if node in tail):
        rows.narrow(node, tail)
    [output] = graph.find_nodes(op="output")
    output.args = map_arg(output.args, lambda x: rows.scatter(output, x, tail[x]) if x in tail else x)
    for note in notes:
        note.replace_all_uses_with(arguments(note)["query_start_loc"])
        graph.erase_node(note)
    log.info("%d linear ops run only on the rows that are read", sum(is_call(x, ops._linear.default) for x in tail))


def _find_tail(graph: Graph, rows: "_Rows") -> dict[Node, int]:
    """The nodes from which only row-wise ops lead to the output, each with the axis of its rows."""
    tail: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        axis = rows.axis_of(node)
        if axis is not None and all(user in tail or user.op == "output" for user in node.users):
            tail |= {node: axis} if rows.is_row_wise(node) else {}
    # A tuple cannot be gathered, so its parts stay in the head with the op that makes it.
    return {x: axis for x, axis in tail.items() if x.target is not operator.getitem or x.args[0] in tail}


def _is_static(x: Any) -> bool:
    return all(isinstance(size, int) for size in x.shape) if isinstance(x, Tensor) else not isinstance(x, torch.SymInt)


class _Rows:
    def __init__(self, count: Node, read_rows: Node) -> None:
        self._count, self._tokens, self._read_rows = count, value(count), read_rows
        self._gathered: dict[Node, Node] = {}

    def axis_of(self, node: Node) -> int | None:
        """The axis that counts the tokens, if the node's tensors have just one, and no other of unknown size."""
        axes: set[int | None] = set()
        for tensor in tree_leaves(value(node)):
            shape = tensor.shape if isinstance(tensor, Tensor) else ()
            unknown = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
            axes.add(unknown[0] if len(unknown) == 1 and equal(shape[unknown[0]], self._tokens) else None)
        return axes.pop() if len(axes) == 1 else None

    def _counts_tokens(self, node: Node) -> bool:
        """Whether it has a row for each token, or is their number."""
        is_number = isinstance(value(node), torch.SymInt)
        return equal(value(node), self._tokens) if is_number else self.axis_of(node) is not None

    def is_row_wise(self, node: Node) -> bool:
        if node.op != "call_function" or all(self.axis_of(x) is None for x in node.all_input_nodes):
            return False
        if is_call(node, ops.paged_attention.default):
            return is_call(arguments(node)["query_start_loc"], ops._note_read_rows.default)
        # Any other input of unknown size might describe the batch.
        if not all(self._counts_tokens(x) or _is_static(value(x)) for x in node.all_input_nodes):
            return False
        if is_call(node, aten.index.Tensor):  # A look-up in a table, as of rotary angles.
            return _is_static(value(node.args[0]))
        if is_call(node, aten.gather.default):
            return arguments(node)["dim"] % value(node).dim() != self.axis_of(node)
        return node.target in _ROW_WISE or not _ROW_WISE_TAGS.isdisjoint(getattr(node.target, "tags", ()))

    def narrow(self, node: Node, tail: dict[Node, int]) -> None:
        """Makes a node of the tail take the read rows. The nodes before it must have been narrowed."""
        if is_call(node, ops.paged_attention.default):
            note = arguments(node)["query_start_loc"]
            node.replace_input_with(note, arguments(note)["read_starts"])
            sources = [arguments(node)["query"]]
        else:
            sources = node.all_input_nodes
        for source in sources:
            if source not in tail and self._counts_tokens(source):
                node.replace_input_with(source, self._gather(node, source))
        if node.target in RESHAPES:
            node.target = aten.reshape.default  # A gathered tensor has other strides, which a view may not take.
        internals.update_value(node)

    def _gather(self, before: Node, source: Node) -> Node:
        if source not in self._gathered:
            axis = self.axis_of(source)
            self._gathered[source] = (
                insert(before, aten.sym_size.int, self._read_rows, 0)
                if axis is None
                else insert(before, aten.index.Tensor, source, [*[None] * axis, self._read_rows])
            )
        return self._gathered[source]

    def scatter(self, before: Node, result: Node, axis: int) -> Node:
        tensor = value(result)
        shape = [*tensor.shape[:axis], self._count, *tensor.shape[axis + 1 :]]
        zeros = insert(before, aten.full.default, shape, 0, dtype=tensor.dtype, device=tensor.device)
        return insert(before, aten.index_put.default, zeros, [*[None] * axis, self._read_rows], result)
