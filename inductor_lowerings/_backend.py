"""The three ways to use the passes: a Dynamo back end, a switch for `inductor`, and options for `compile_fx`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from inductor_lowerings import _toolchain
from inductor_lowerings._fx import internals
from inductor_lowerings._passes.pipeline import CpuOpsPass
from inductor_lowerings._replayed import ReplayedGraph


def _user_passes(options: Mapping[str, Any]) -> list[Any]:
    return [other for other in internals.joint_passes(options) if not isinstance(other, CpuOpsPass)]


def with_our_pass(options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor options that run our pass after the user's own."""
    return {**options, internals.JOINT_PASSES: [*_user_passes(options), CpuOpsPass()]}


def compile_graph(
    graph: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """The `cpu_ops` back end. It takes the modes and options of the `inductor` back end."""
    _toolchain.prepare()
    options = with_our_pass(internals.checked_options(mode, options))
    return internals.compile_graph(
        graph, inputs, options, ReplayedGraph if options.pop(internals.REPLAY, False) else None
    )


def enable() -> None:
    """Adds our passes to torch's own `inductor` back end and to AOTInductor, for all that is compiled from now on."""
    _toolchain.prepare()
    internals.set_joint_passes(with_our_pass({})[internals.JOINT_PASSES])


def disable() -> None:
    """Removes our passes again, and keeps the user's own. Code that is already compiled stays as it is."""
    internals.set_joint_passes(_user_passes({}))
