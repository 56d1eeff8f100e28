"""A linear op in a graph, as a record that the passes edit."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from cpu_ops import _providers
from cpu_ops._providers.base import Fusion
from cpu_ops._runtime.linear_args import ACTIVATIONS, PLAIN, LinearArgs
from inductor_lowerings._fx import internals
from inductor_lowerings._fx.graph import arguments, calls, insert, is_call, log, replace, value

_PROVIDER_OF_OP = {provider.linear_op: name for name, provider in _providers.PROVIDERS.items()}


@dataclasses.dataclass
class Linear(LinearArgs[Any]):
    """The arguments of a linear node, and the name of the provider (set of kernels) whose op it calls."""

    provider: str = dataclasses.field(kw_only=True)

    @staticmethod
    def of(node: Any) -> "Linear":
        return Linear(**arguments(node), provider=_PROVIDER_OF_OP[node.target])

    def but(self, **changes: Any) -> "Linear":
        """A copy with some arguments changed."""
        return dataclasses.replace(self, **changes)

    def parts(self) -> list[str]:
        """The names of the steps that are fused into this op, for the log."""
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

    # The epilogue has a fixed order, so a step can be fused only while nothing is fused at its stage or later.

    @property
    def has_nothing_after_gate(self) -> bool:
        return self.out_scale == 1 and self.late_scale is None and self.residual is None

    @property
    def has_nothing_after_bias(self) -> bool:
        return self.activation == 0 and not self.gated and self.has_nothing_after_gate

    def can_fuse(self, fusion: Fusion, node: Node) -> bool:
        """Whether the provider that will run `node` has this fusion. Freezing may yet hand it to another provider."""
        will_be_packed = self.out_features == PLAIN and internals.is_freezing()
        provider = _providers.for_packing(value(node).dtype) if will_be_packed else self.provider
        is_missing = fusion in _providers.PROVIDERS[provider].missing_fusions
        if is_missing:
            log.debug("%s: no %s, since %s does not fuse it", node.name, fusion.value, provider)
        return not is_missing

    def insert(self, before: Node) -> Node:
        return insert(before, _providers.PROVIDERS[self.provider].linear_op, *self.positional())

    def replace(self, old: Node) -> Node:
        """Puts this op in the place of `old`, and erases the nodes that only `old` needed."""
        new = self.insert(old)
        log.debug("%s: is now %s, with %s", old.name, new.name, " + ".join(self.parts()))
        replace(old, new)
        return new


def is_linear(node: Any) -> bool:
    return is_call(node, *_PROVIDER_OF_OP)


def linears(graph: Graph) -> Iterator[Node]:
    """The linear ops of all providers, in graph order."""
    return calls(graph, *_PROVIDER_OF_OP)
