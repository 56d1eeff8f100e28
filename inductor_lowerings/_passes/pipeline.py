"""The pass that Inductor calls, and the order in which it runs the rewrites."""

import collections
import math

from torch import fx

from cpu_ops._cache_key import cache_key
from inductor_lowerings import _lowerings
from inductor_lowerings._fx import internals
from inductor_lowerings._fx.graph import log
from inductor_lowerings._fx.linear import Linear, linears
from inductor_lowerings._passes import (
    attention,
    constants,
    epilogue,
    layer_norm,
    matmul,
    matmul_attention,
    norm,
    patches,
    rotary,
    rotary_write,
    router,
    unread_rows,
)


class CpuOpsPass(internals.GraphPass):
    """Runs on the joint graph, because under freezing oneDNN or MKL has taken the matmuls before any later hook."""

    def uuid(self) -> str:
        return cache_key()

    def __repr__(self) -> str:
        return "CpuOpsPass()"

    def __call__(self, graph: fx.Graph) -> None:
        if internals.needs_gradients(graph):
            log.info("left a graph to Inductor, since it needs gradients")
            return
        if internals.patterns_are_wanted():
            internals.make_constant(math.pi)  # A GELU that is written out is known by its values.
        internals.keep_output_strides(graph)
        attention.replace_attention(graph)
        if internals.patterns_are_wanted():
            matmul_attention.replace_matmul_attention(graph)
            layer_norm.replace_layer_norms(graph)
        patches.replace_patch_embeddings(graph)
        matmul.replace_matmuls(graph)
        router.replace_top_k(graph)
        if internals.patterns_are_wanted():
            epilogue.fuse_epilogues(graph)
            norm.fold_norms(graph)
            rotary_write.fuse_rotary_writes(graph)
            rotary.rewrite_rotations(graph)
        unread_rows.skip_unread_rows(graph)
        log.info("graph has %s", _summary(graph))


def _summary(graph: fx.Graph) -> str:
    counts = collections.Counter(part for node in linears(graph) for part in Linear.of(node).parts())
    ours = (node.target for node in graph.nodes if getattr(node.target, "namespace", None) == "cpu_ops")
    counts["attention"] = sum("attention" in str(op) for op in ours)
    return ", ".join(f"{count} {part}" for part, count in counts.items() if count) or "no op of ours"


def _is_active() -> bool:
    return any(isinstance(other, CpuOpsPass) for other in internals.joint_passes({}))


# These two registrations are global. They act only in a compilation that includes our pass, because only then is our
# cache key part of Inductor's.
internals.after_freezing(constants.pack_constants, when=_is_active)
_lowerings.register(when=_is_active)
