"""Replaces the top-k in a model's own routing function. Inductor compiles all else in it, however it scores.

torch's own top-k would make a replayed step return to Python in every layer.
"""

import operator

import torch
from torch.fx import Graph

from cpu_ops._runtime.library import ops
from inductor_lowerings._fx.graph import CONVERT, arguments, aten, calls, insert, is_call, replace, value, why_not_ours

_MOST_CHOSEN = 64  # Our op sorts by insertion.


def replace_top_k(graph: Graph) -> None:
    if not any(calls(graph, ops._moe.default)):
        return
    for node in calls(graph, aten.topk.default):
        call = arguments(node)
        scores, k = call["self"], call["k"]
        is_along_rows = value(scores).dim() > 0 and call["dim"] in (-1, value(scores).dim() - 1)
        if not (is_along_rows and call["largest"] and isinstance(k, int) and k <= _MOST_CHOSEN) or why_not_ours(scores):
            continue
        indices = insert(node, ops._top_k.default, insert(node, CONVERT, scores, torch.float32), k)
        for result in [user for user in node.users if is_call(user, operator.getitem)]:
            replace(result, indices if result.args[1] else insert(result, aten.gather.default, scores, -1, indices))
