"""Replaces scaled_dot_product_attention, and drops the copies of K, V and the mask that only torch's kernel needs."""

import operator
from typing import Any

import torch
from torch.fx import Graph

from cpu_ops._ops.attention import MAX_HEAD_SIZE
from cpu_ops._runtime.library import ops
from inductor_lowerings._fx.graph import (
    RESHAPES,
    arguments,
    aten,
    calls,
    equal,
    insert,
    is_call,
    log,
    only_user,
    replace,
    value,
    why_not_ours,
)
from inductor_lowerings._fx.strides import is_dense, is_returned, strides_matter


def replace_attention(graph: Graph) -> None:
    for node in calls(graph, aten._scaled_dot_product_flash_attention_for_cpu.default):
        call = arguments(node)
        if reason := _why_not(call, result := only_user(node)):
            log.debug("%s: left to Inductor, since %s", node.name, reason)
            continue
        keys, values = without_repeats(call["key"], call["value"])
        operands = (call["query"], keys, values, _boolean_mask(call["attn_mask"]), call["is_causal"], call["scale"])
        new = insert(result, ops.attention.default, *operands, True)
        log.debug("%s: is now %s, with %s KV heads", node.name, new.name, value(keys).shape[1])
        # Views of the result were traced with torch's strides, and may be invalid with ours. So keep the
        # old fake value until Inductor has turned those views into reshapes.
        new.meta["val"] = value(result)
        replace(result, new)


def _why_not(call: dict[str, Any], result: Any) -> str | None:
    query, key, values = (value(call[name]) for name in ("query", "key", "value"))
    if call["dropout_p"] != 0:
        return "it has dropout"
    if not is_call(result, operator.getitem) or result.args[1] != 0:
        return "its log-sum-exp is used"
    if strides_matter(result):
        return "a later op reads the strides of its result"
    if torch.__version__ < "2.14" and is_returned(result) and not is_dense(result):
        return "the graph returns it, and this version of Inductor would not restore its strides"
    # Compare heads and head sizes only. The lengths are equal, but may have a symbol each.
    if not equal(key.shape[1::2], values.shape[1::2]) or query.shape[-1] > MAX_HEAD_SIZE:
        return f"its heads are larger than {MAX_HEAD_SIZE}, or values differ from keys in shape"
    return why_not_ours(call["query"], call["key"], call["value"])


def without_repeats(keys: Any, values: Any) -> tuple[Any, Any]:
    fewer = _before_repeat(keys), _before_repeat(values)
    return fewer if equal(*(value(x).shape[1] for x in fewer)) else (keys, values)


def _before_repeat(heads: Any) -> Any:
    """Returns K or V as it was before its H heads were repeated by the GQA ratio R, or else `heads` itself.

    The repeat is [B, H, L, D] -> [B, H, 1, L, D] -> [B, H, R, L, D] -> [B, H * R, L, D].
    """
    node = heads.args[0] if is_call(heads, *RESHAPES) else None
    node = node.args[0] if is_call(node, aten.clone.default) else node  # type: ignore[union-attr]
    if not is_call(node, aten.expand.default) or not is_call(spread := node.args[0], aten.unsqueeze.default):  # type: ignore[union-attr]
        return heads
    source = spread.args[0]
    if value(source).dim() != 4 or spread.args[1] not in (2, -3) or value(node).dim() != 5:
        return heads
    batch, kv_heads, length, size = value(source).shape
    return source if equal(value(heads).shape, (batch, kv_heads * value(node).shape[2], length, size)) else heads


def constant_number(node: Any) -> Any:
    """The value of a constant scalar tensor, or None."""
    if is_call(node, aten.full.default) and value(node).dim() == 0:
        return node.args[1]
    return node.args[0] if is_call(node, aten.scalar_tensor.default) else None


def _boolean_mask(mask: Any) -> Any:
    """Undoes where(mask, 0, -inf), which is how torch's kernel is given a boolean mask."""
    if is_call(mask, aten.where.self) and [constant_number(operand) for operand in mask.args[1:]] == [0, -torch.inf]:
        return mask.args[0]
    return mask
