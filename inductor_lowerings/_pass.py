"""The pass, and the order of its steps."""

import collections

from torch import fx

from cpu_ops._cache_key import cache_key
from inductor_lowerings import _attention, _constants, _epilogue, _internals, _lowerings, _matmul, _norm, _rotary
from inductor_lowerings._graph import log
from inductor_lowerings._linear import Linear, linears


class CpuOpsPass(_internals.GraphPass):
    """Runs on the joint graph: under freezing, every later hook finds matmuls already taken by oneDNN or MKL."""

    def uuid(self) -> str:
        return cache_key()

    def __repr__(self) -> str:
        return "CpuOpsPass()"

    def __call__(self, graph: fx.Graph) -> None:
        if _internals.needs_gradients(graph):
            log.info("left a graph to Inductor, since it needs gradients")
            return
        _attention.replace_attention(graph)
        _matmul.replace_matmuls(graph)
        if _internals.patterns_are_wanted():
            _epilogue.fuse_epilogues(graph)
            _norm.fold_norms(graph)
            _rotary.rewrite_rotations(graph)
        counts = collections.Counter(part for node in linears(graph) for part in Linear.of(node).parts())
        counts["attention"] = sum("attention" in getattr(node.target, "_opname", "") for node in _ours(graph))
        log.info(
            "graph has %s", ", ".join(f"{count} {part}" for part, count in counts.items() if count) or "no op of ours"
        )


def _ours(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if getattr(node.target, "namespace", None) == "cpu_ops"]


def _is_active() -> bool:
    return any(isinstance(other, CpuOpsPass) for other in _internals.joint_passes({}))


# Both are global, so both stand aside unless the pass, and with it our cache key, is part of the compilation.
_internals.after_freezing(_constants.pack_constants, when=_is_active)
_lowerings.register(when=_is_active)
