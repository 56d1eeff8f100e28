"""The ways in: a Dynamo back end, a switch for the stock one, and options for those who call Inductor themselves."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from inductor_lowerings import _internals
from inductor_lowerings._pass import CpuOpsPass


def _their_passes(options: Mapping[str, Any]) -> list[Any]:
    return [other for other in _internals.joint_passes(options) if not isinstance(other, CpuOpsPass)]


def with_our_pass(options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor options that run our pass after the user's own."""
    return {**options, _internals.JOINT_PASSES: [*_their_passes(options), CpuOpsPass()]}


def compile_graph(
    graph: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """The `cpu_ops` back end. It takes the modes and options of the stock one."""
    return _internals.compile_graph(graph, inputs, with_our_pass(_internals.checked_options(mode, options)))


def enable() -> None:
    """Adds our passes to the stock `inductor` back end and to AOTInductor, for all that is compiled from now on."""
    _internals.set_joint_passes(with_our_pass({})[_internals.JOINT_PASSES])


def disable() -> None:
    """Takes them out again, and leaves the user's own. Code that is already compiled stays as it is."""
    _internals.set_joint_passes(_their_passes({}))
