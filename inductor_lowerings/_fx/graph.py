"""Small tools for reading and rewriting a graph of ATen ops."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from cpu_ops._runtime.library import FLOAT_DTYPES
from inductor_lowerings._fx import internals

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)

log = logging.getLogger("inductor_lowerings")


def value(node: Any) -> Any:
    """The fake tensor or symbolic number that a node stands for."""
    return node.meta.get("val") if isinstance(node, Node) else node


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def calls(graph: Graph, *targets: Any) -> Iterator[Node]:
    """The calls of these ops, in graph order. It skips nodes that the caller erases while iterating."""
    return (node for node in list(graph.nodes) if is_call(node, *targets) and not node._erased)


def arguments(node: Any) -> dict[str, Any]:
    """A call's arguments by their names in the schema, with defaults filled in."""
    formals = node.target._schema.arguments
    given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | node.kwargs
    return {formal.name: given.get(formal.name, formal.default_value) for formal in formals}


def equal(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are equal for every value of their symbols. It adds no guard that could recompile."""
    if isinstance(a, Sequence):
        return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))
    return statically_known_true(a == b)


def only_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def other_operand(node: Node, operand: Node) -> Any:
    return node.args[1] if node.args[0] is operand else node.args[0]


def before_converts(node: Any) -> Any:
    """Skips back over conversions that only widen a float to float32."""
    while is_call(node, CONVERT) and node.args[1] == torch.float32 and value(node.args[0]).dtype in FLOAT_DTYPES:
        node = node.args[0]
    return node


def late_number(node: Any) -> Any:
    """Matches a Python float under dynamic=True, which arrives as a float64 scalar tensor. Returns that, or None."""
    source = node.args[0] if is_call(node, CONVERT) and node.args[1] == torch.float32 else None
    tensor = value(source)
    return source if isinstance(tensor, Tensor) and tensor.dtype == torch.float64 and tensor.dim() == 0 else None


def why_not_ours(*nodes: Any) -> str | None:
    """Why our kernels cannot take these operands, or None. They take strided CPU tensors of one float dtype."""
    tensors = [value(node) for node in nodes]
    if not all(isinstance(x, Tensor) and x.is_cpu and x.layout == torch.strided for x in tensors):
        return "it is not on dense CPU tensors"
    if tensors[0].dtype not in FLOAT_DTYPES or any(x.dtype != tensors[0].dtype for x in tensors):
        return f"it is in {', '.join(dict.fromkeys(str(x.dtype) for x in tensors))}"
    return None


def insert(before: Node, target: Any, *args: Any, **constants: Any) -> Node:
    """Adds a call to the graph, with its fake value."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, constants)
    node.meta = {key: before.meta[key] for key in internals.PROVENANCE if key in before.meta}
    with internals.fake_mode():
        node.meta["val"] = target(*map_arg(args, value), **constants)
    return node


def sizes_of(before: Node, node: Any) -> list[Any]:
    """The shape of `node`, as arguments for a new call: a number for each known size, and a node for each other."""
    shape = enumerate(value(node).shape)
    return [size if isinstance(size, int) else insert(before, aten.sym_size.int, node, axis) for axis, size in shape]


def reshape(before: Node, node: Any, sizes: Sequence[Any]) -> Node:
    """Reshapes `node`. If it is itself a reshape of a tensor with the wanted shape, returns that tensor instead.

    Linear ops that read the same input then read the same node, which is how the later passes recognise them.
    """
    result = insert(before, aten.reshape.default, node, list(sizes))
    found, source = result, node
    while True:
        if equal(value(source).shape, value(result).shape):
            found = source
        if not is_call(source, *RESHAPES):
            break
        source = source.args[0]
    if found is not result:
        result.graph.erase_node(result)
    return found


def replace(old: Node, new: Node) -> None:
    """Also erases the nodes that only `old` needed, since the passes decide by the number of a node's users."""
    old.replace_all_uses_with(new)
    erase_if_unused(old)


def erase_if_unused(*nodes: Any) -> None:
    """Also erases the nodes that only these needed."""
    unused = list(nodes)
    while unused:
        node = unused.pop()
        if (
            node.op == "call_function"
            and not node.users
            and not node._erased
            and not node.is_impure(impure_random=False)
        ):
            unused += node.all_input_nodes
            node.graph.erase_node(node)
