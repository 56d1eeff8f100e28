"""`explain`, which reads from torch's profiler what ran on cpu-ops."""

import collections
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

_CALL = "cpu_ops.explain"
_OUR_MATMUL = re.compile(r"cpu_ops::\w*(linear|attention|moe)")
_OTHER_MATMUL = re.compile(
    r"aten::(mm|addmm|bmm|baddbmm|addbmm|mv|addmv|dot|convolution|_int_mm|_grouped_mm|_weight_int\dpack_mm\w*)$"
    r"|aten::(_scaled_dot_product_\w+|_native_multi_head_attention|_transformer_encoder_layer_fwd|mkldnn_rnn_layer)$"
    r"|(mkl|mkldnn|onednn|quantized|zentorch)::\w*(linear|conv|mm)"
)
_OUR_DTYPES = ("float", "c10::BFloat16", "c10::Half")

# Events whose own time is not that of our kernels.
_CONTAINERS = ("cpu_ops::_replay", "cpu_ops::inductor_kernel", "cpu_ops::torch_call")
_COMPILED = ("## Call CompiledFxGraph", "cpu_ops::torch_call")


class Miss(NamedTuple):
    """Matmuls of one kind that did not run on cpu-ops."""

    op: str
    shapes: str
    reason: str
    calls: int
    seconds: float


@dataclass(frozen=True)
class Report:
    """What `explain` found. Print it. An attention op counts as one matmul.

    Attributes:
        result: What the function returned.
        seconds: The call's time, without `compile_seconds`.
        misses: The matmuls that did not run on cpu-ops, slowest first.
    """

    result: Any
    seconds: float
    compile_seconds: float
    our_seconds: float
    our_matmuls: int
    misses: list[Miss]

    @property
    def matmuls(self) -> int:
        return self.our_matmuls + sum(miss.calls for miss in self.misses)

    def __repr__(self) -> str:
        rest = self.seconds - self.our_seconds - sum(miss.seconds for miss in self.misses)
        lines = [
            f"cpu-ops ran {self.our_matmuls} of {self.matmuls} matmuls, "
            f"and {self.our_seconds / self.seconds:.0%} of {self.seconds * 1e3:.2f} ms."
        ]
        lines += [
            f"{miss.seconds / self.seconds:4.0%}  {miss.calls} x {miss.op} on {miss.shapes}: {miss.reason}"
            for miss in self.misses
        ]
        lines.append(f"{rest / self.seconds:4.0%}  Python, and ops that are no matmuls")
        if self.compile_seconds:
            lines.append(f"Compiling took {self.compile_seconds:.1f} s more. The next calls will be faster too.")
        return "\n".join(lines)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls the function once, and reports what ran on cpu-ops, what did not, and why."""
    if not callable(function):
        raise TypeError(f"cpu_ops.explain: function is a {type(function).__name__}, but must be callable")
    if torch.autograd.profiler._is_profiler_enabled:
        raise RuntimeError("cpu_ops.explain: torch's profiler is already running, and cannot be nested")
    profile = torch.autograd.profiler.profile(record_shapes=True, use_kineto=True)
    with profile, torch.profiler.record_function(_CALL):
        result = function(*args, **kwargs)
    call = next(event for event in profile.function_events if event.name == _CALL)

    compiling = ours = 0.0
    our_matmuls = 0
    misses: dict[tuple[str, str, str], list[float]] = collections.defaultdict(list)
    for event, ancestors in _outermost(call, ()):
        seconds = event.cpu_time_total / 1e6
        if _is_compiling(event):
            compiling += seconds
        elif event.name.startswith("cpu_ops::"):
            ours += seconds
            our_matmuls += bool(_OUR_MATMUL.match(event.name))
        else:
            shapes = " and ".join([str(shape) for shape in event.input_shapes if len(shape) > 1][:2] or ["vectors"])
            misses[event.name, shapes, _reason(event, ancestors)].append(seconds)
    slowest_first = sorted((Miss(*kind, len(x), sum(x)) for kind, x in misses.items()), key=lambda x: -x.seconds)
    return Report(result, call.cpu_time_total / 1e6 - compiling, compiling, ours, our_matmuls, slowest_first)


def _is_compiling(event: Any) -> bool:
    return event.name.endswith("(dynamo_timed)") or event.name in ("dynamo", "entire_frame_compile")


def _outermost(parent: Any, ancestors: tuple[str, ...]) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """The compilations, our ops and the other matmuls, each with the names of the events that it lies in."""
    for event in parent.cpu_children:
        is_ours = event.name.startswith("cpu_ops::") and event.name not in _CONTAINERS
        if is_ours or _is_compiling(event) or _OTHER_MATMUL.match(event.name):
            yield event, ancestors
        else:
            yield from _outermost(event, (*ancestors, event.name))


def _reason(event: Any, ancestors: tuple[str, ...]) -> str:
    name, dtype = event.name, event.input_dtypes[0]
    if not name.startswith("aten::"):
        return "another library has taken it"
    if dtype not in _OUR_DTYPES:
        return f"it is in {dtype}, and not in float32, bfloat16 or float16"
    if "CompiledFunction" in ancestors:
        return "its graph needs gradients"
    if not any(ancestor.startswith(_COMPILED) for ancestor in ancestors):
        if "aten::linear" not in ancestors:
            return "it runs uncompiled"
        return "it runs uncompiled, and " + ("gradients are on" if event.sequence_nr >= 0 else "is not prepacked")
    if name == "aten::convolution":
        return "it is a convolution, and no patch embedding"
    if name in ("aten::bmm", "aten::baddbmm"):
        return "each entry of its batch has a matrix of its own, and it is no attention that we know"
    if "scaled_dot" in name:
        return "it was compiled without our passes, or has dropout, or values that differ from its keys in shape"
    if name in ("aten::mm", "aten::addmm"):
        return "it was compiled without our passes, or has an alpha or a beta"
    return "we have no kernel for it"
