"""Every private name of Inductor that the passes use. With a new torch, check this file and _lowerings.py first."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._inductor import codecache, config, cpu_vec_isa
from torch._inductor.compile_fx import compile_fx, compile_fx_inner, record_original_output_strides
from torch._inductor.custom_graph_pass import CustomGraphPass as GraphPass
from torch._inductor.freezing_utils import maybe_set_is_frozen_param
from torch._inductor.fx_passes import freezing_patterns
from torch._inductor.pattern_matcher import PatternMatcherPass
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["GraphPass"]

JOINT_PASSES = "joint_custom_post_pass"
REPLAY = "triton.cudagraphs"  # The option that mode="reduce-overhead" sets.

# While the passes run, a call that writes to an argument is wrapped in one of these, and returns the written tensor.
FUNCTIONALIZED = (torch.ops.higher_order.auto_functionalized, torch.ops.higher_order.auto_functionalized_v2)

# The metadata that says where in the model a node came from. A new node inherits it from the one that it replaces.
PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "from_node")


def checked_options(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Expands `mode` and validates `options`, as the `inductor` back end does."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def compile_graph(
    graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any], wrap: Callable[..., Any] | None
) -> Any:
    """wrap(function, indices) replaces the generated function of a graph that needs no gradients.

    The indices are those of the arguments that are parameters or buffers, or that the graph writes to.
    """
    if wrap is None:
        return compile_fx(graph, inputs, config_patches=options)

    def compile_and_wrap(*args: Any, **kwargs: Any) -> Any:
        compiled: Any = compile_fx_inner(*args, **kwargs)
        if kwargs.get("is_inference") and hasattr(compiled, "mutated_input_idxs"):
            in_place = {*kwargs.get("static_input_idxs", ()), *compiled.mutated_input_idxs}
            compiled.current_callable = wrap(compiled.current_callable, in_place)
        return compiled

    # A hit in AOTAutograd's cache would skip `compile_and_wrap`. Inductor's own cache is inside it.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx(graph, inputs, compile_and_wrap, config_patches=options)


def joint_passes(options: Mapping[str, Any]) -> list[Any]:
    passes = options.get(JOINT_PASSES, config.joint_custom_post_pass)
    return list(passes) if isinstance(passes, list | tuple) else [] if passes is None else [passes]


def set_joint_passes(passes: list[Any]) -> None:
    config.joint_custom_post_pass = passes if len(passes) > 1 else passes[0] if passes else None


def default_to_no_precompiled_headers() -> None:
    if "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS" not in os.environ:
        config.cpp_cache_precompile_headers = False


def patterns_are_wanted() -> bool:
    return config.pattern_matcher


def is_freezing() -> bool:
    return config.freezing


def keep_output_strides(graph: fx.Graph) -> None:
    """Makes Inductor give each output the strides that it has now. Under freezing it would look only after our pass."""
    record_original_output_strides(graph.owning_module)  # type: ignore[arg-type]


def is_root_output(output: fx.Node) -> bool:
    """Whether this is the output of a whole function, and not of a subgraph. AOTAutograd describes only that."""
    return "desc" in output.meta


def keep_in_memory(node: fx.Node) -> None:
    """Makes Inductor store this value once, and not recompute it inside each kernel that reads it."""
    node.meta["inductor_realize_to_strides"] = True


def retarget(call: fx.Node, op: Any, kwargs: dict[str, Any], result: Tensor) -> None:
    """Makes a functionalised call one of `op`, which writes to the same tensors and returns a tensor like `result`."""
    call.args, call.kwargs = (op,), kwargs
    call.meta["val"] = (result, *call.meta["val"][1:])  # The op's own result comes before the written tensors.
    call.meta.pop("eager_input_vals", None)  # These are the old arguments' strides, and our ops take any.


def update_value(node: fx.Node) -> None:
    """Works out a node's fake value again, after those of its arguments have changed."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    with fake_mode():
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    for stale in ("eager_input_vals", "tensor_meta"):
        node.meta.pop(stale, None)


def prepare_cpp_builds() -> None:
    """Has Inductor try which vector ISAs the compiler can build for, and precompile its header. It keeps both.

    The empty kernel is not built, since nothing waits for it.
    """
    codecache.CppPythonBindingsCodeCache.load_async("")


def reduction_lanes(dtype: torch.dtype) -> int:
    """How many partial sums Inductor's loop keeps, as it adds up values that it loads in this dtype."""
    isa = cpu_vec_isa.pick_vec_isa()
    return isa.nelements(dtype) if isa else 1


def needs_gradients(graph: fx.Graph) -> bool:
    return any("tangents" in str(node.target) for node in graph.find_nodes(op="placeholder"))


def make_constant(number: float) -> None:
    """Has Dynamo trace again, with a constant for each float input that is now `number`, if there is such an input.

    Under `dynamic=True` it makes an input of every float that a model reads from a module or an attribute.
    """
    shapes = V.fake_mode.shape_env
    symbols = (
        [x for x, hint in shapes.backed_var_to_val.items() if hint.is_Float and float(hint) == number] if shapes else []
    )
    if names := [x.name for x in symbols if not TensorifyState.should_specialize(x.name)]:
        for name in names:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis


@contextlib.contextmanager
def fake_mode() -> Iterator[None]:
    with V.fake_mode, enable_python_dispatcher():
        yield


def real_tensors() -> contextlib.AbstractContextManager[Any]:
    """Suspends fake mode, so that a pass can compute with real values."""
    return _disable_current_modes()


def after_freezing(run: Callable[[fx.Graph], None], when: Callable[[], bool]) -> None:
    """Registers `run` at the point where weights have become constants, but the cache key is not yet computed.

    It must not run later. The key leaves out the values of frozen constants, so a packed weight that a later pass made
    would be cached with the graph, and then be served to a model with other weights.
    """

    class Pass(PatternMatcherPass):
        """A real pattern pass, because Inductor may later register its own patterns at this index of the list."""

        def apply(self, graph: Any) -> int:
            count = super().apply(graph)
            if when():
                run(graph)
            return count

    freezing_patterns.pass_patterns.append(Pass())


def constant_of(node: Any) -> Any:
    return fx.graph_module._get_attr(node.graph.owning_module, node.target)


def add_constant(graph: fx.Graph, tensor: Tensor) -> fx.Node:
    module: Any = graph.owning_module
    module.cpu_ops_constants = getattr(module, "cpu_ops_constants", 0) + 1
    name = f"_frozen_cpu_ops{module.cpu_ops_constants}"
    module.register_buffer(name, tensor)
    maybe_set_is_frozen_param(tensor)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        node = graph.get_attr(name)
    node.meta["val"] = V.fake_mode.from_tensor(tensor, static_shapes=True)
    return node
