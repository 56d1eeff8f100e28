"""A linear op in a graph, as a record that the passes edit."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from cpu_ops import _providers
from cpu_ops._ops.linear import ACTIVATIONS
from cpu_ops._runtime.library import ops
from cpu_ops._weights.packed_weight import PLAIN
from inductor_lowerings import _internals
from inductor_lowerings._graph import arguments, insert, log, replace, value

_PROVIDERS = {f"cpu_ops::{op}": provider for provider, op in _providers.LINEAR_OPS.items()}

# What a provider would do no faster than Inductor's own kernel.
_LACKS = {"native": (), "zentorch": ("merged gate", "norm", "late scale"), "triton": ("gate", "norm", "late scale")}


@dataclasses.dataclass(frozen=True)
class Linear:
    """After the provider come the arguments of `cpu_ops::_linear`, in order."""

    provider: str
    x: Any
    weight: Any
    out_features: Any = PLAIN
    bias: Any = None
    activation: int = 0
    gated: bool = False
    out_scale: Any = 1.0
    residual: Any = None
    up: Any = None
    up_bias: Any = None
    norm: Any = None
    norm_eps: float = 0.0
    late_scale: Any = None
    late_eps: Any = None
    fusion_key: int = 0

    @staticmethod
    def of(node: Any) -> "Linear":
        return Linear(_PROVIDERS[node.target.name()], **arguments(node))

    def but(self, **changes: Any) -> "Linear":
        return dataclasses.replace(self, **changes)

    def parts(self) -> list[str]:
        present = {
            "linear": True,
            "norm": self.norm is not None,
            "bias": self.bias is not None,
            str(ACTIVATIONS[self.activation]): self.activation != 0,
            "gate": self.gated,
            "scale": self.out_scale != 1 or self.late_scale is not None,
            "residual": self.residual is not None,
        }
        return [part for part, is_present in present.items() if is_present]

    @property
    def ends_before_scale(self) -> bool:
        return self.out_scale == 1 and self.late_scale is None and self.residual is None

    @property
    def ends_before_activation(self) -> bool:
        return self.activation == 0 and not self.gated and self.ends_before_scale

    def takes(self, part: str, node: Node) -> bool:
        will_be_packed = self.out_features == PLAIN and _internals.is_freezing()
        provider = _providers.for_packing(value(node).dtype) if will_be_packed else self.provider
        if part in _LACKS[provider]:
            log.debug("%s: no %s, since %s does not fuse it", node.name, part, provider)
        return part not in _LACKS[provider]

    def insert(self, before: Node) -> Node:
        provider, *operands = vars(self).values()
        defaults = [field.default for field in dataclasses.fields(self)][1:]
        while len(operands) > 3 and operands[-1] == defaults[len(operands) - 1]:
            operands.pop()
        return insert(before, getattr(ops, _providers.LINEAR_OPS[provider]).default, *operands)

    def replace(self, old: Node) -> Node:
        new = self.insert(old)
        log.debug("%s: is now %s, with %s", old.name, new.name, " + ".join(self.parts()))
        replace(old, new)
        return new


def is_linear(node: Any) -> bool:
    return isinstance(node, Node) and hasattr(node.target, "_schema") and node.target.name() in _PROVIDERS  # type: ignore[union-attr]


def linears(graph: Graph) -> Iterator[Node]:
    """In order, without those that are erased on the way."""
    return (node for node in list(graph.nodes) if is_linear(node) and not node._erased)
