"""Gets every model compiled, since fusion and replay need its graph. vLLM compiles only those that ask for it."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import Tensor, nn
from torch._dynamo import exc
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import CompilationConfig, CompilationMode, VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from cpu_ops._vllm_plugin import Wrapper, logger
from cpu_ops._vllm_plugin.patches import built_kernels, compile_progress, saved_graph, traced_sources
from inductor_lowerings import _toolchain
from inductor_lowerings._backend import with_our_pass
from inductor_lowerings._fx import internals

# What Dynamo raises for code that it cannot trace. A fault of Inductor or of the C++ compiler is none of these.
TRACING_ERRORS = (exc.Unsupported, exc.TorchRuntimeError, exc.UserError, ConstraintViolationError)


def set_up_inductor(config: CompilationConfig) -> None:
    # Inductor's `cpp_wrapper` stays off: for SmolLM2-360M it saves 0.6 ms a step, and adds 67 s of compiling.
    options = config.inductor_compile_config
    options.update(with_our_pass(options))
    options.setdefault("compile_threads", 4)  # vLLM would build Inductor's few C++ kernels one after another.
    _toolchain.prepare()


@support_torch_compile(
    dynamic_arg_dims={"input_ids": 0, "positions": -1, "inputs_embeds": 0, "intermediate_tensors": 0}
)
class _Traced(nn.Module):
    """vLLM's decorator gives this the compiler, the options and the saved graphs that its own models have."""

    def __init__(self, *, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, positions: Any, inputs_embeds: Any, intermediate_tensors: Any) -> Any:
        return self.model(
            input_ids=input_ids,
            positions=positions,
            inputs_embeds=inputs_embeds,
            intermediate_tensors=intermediate_tensors,
        )


class _CompiledModel(Wrapper):
    """Stands in for a model whose file has no decorator."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._traced = _Traced(model=model)

    def modules(self) -> Iterator[nn.Module]:
        return self._traced.modules()

    def __call__(self, **arguments: Any) -> Tensor:
        """The graph has only the four usual arguments, and some steps bring more, such as BERT's token types."""
        return (self._traced if len(arguments) == 4 else self.wrapped)(**arguments)


def _graphs(model: Any) -> list[Any]:
    """The modules that have vLLM's decorator, apart from the encoders of images and audio."""
    decorated = (x for x in model.modules() if isinstance(x, TorchCompileWithNoGuardsWrapper))
    return [module for module in decorated if not getattr(module, "_is_encoder", False)]


def _reads_the_batch(module: nn.Module) -> bool:
    """Whether a model's own code looks the step's metadata up. A graph would keep that of the warm-up for ever."""
    classes = (x for x in type(module).__mro__ if not x.__module__.startswith("vllm.model_executor.layers."))
    functions = (x for cls in classes for x in vars(cls).values() if hasattr(x, "__code__"))
    return any("attn_metadata" in function.__code__.co_names for function in functions)


def compiled(model: nn.Module, config: VllmConfig) -> Any:
    """What to call in place of the model. One that has a decorator stays as it is, even if that turns compiling off."""
    is_wanted = config.compilation_config.mode == CompilationMode.DYNAMO_TRACE_ONCE
    if not is_wanted or _graphs(model) or any(map(_reads_the_batch, model.modules())):
        return model
    return _CompiledModel(model)


def is_compiled(model: Any) -> bool:
    return not all(module.do_not_compile for module in _graphs(model))


def is_one_graph(model: Any) -> bool:
    """Whether one compiled graph holds every layer that has a cache or a state, so that none reads its output."""
    graphs = [module for module in _graphs(model) if not module.do_not_compile]

    def with_memory(root: Any) -> list[AttentionLayerBase]:
        return [module for module in root.modules() if isinstance(module, AttentionLayerBase)]

    return len(graphs) == 1 and with_memory(graphs[0]) == with_memory(model)


def give_up(model: Any) -> None:
    for module in _graphs(model):
        module.do_not_compile = True


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """For the warm-up, in which the model is compiled or its saved graph is loaded."""
    with saved_graph.PATCH.applied(), built_kernels.PATCH.applied(), compile_progress.PATCH.applied(_compiling):
        yield


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    # Tracing keeps one core busy. Meanwhile another can run the C++ compiler, which takes seconds.
    with progress(), traced_sources.PATCH.applied(), ThreadPoolExecutor(1) as pool:
        pool.submit(internals.prepare_cpp_builds)
        yield


@contextlib.contextmanager
def progress(interval: float = 15) -> Iterator[None]:
    """Logs a line every `interval` seconds, since the compiler itself is silent for minutes."""
    logger.info("Compiling the model. The first start can take minutes; --enforce-eager skips this, but serves slower.")
    start, finished = time.monotonic(), threading.Event()

    def report() -> None:
        while not finished.wait(interval):
            logger.info("Still compiling, after %d s", time.monotonic() - start)

    reporter = threading.Thread(target=report, name="cpu-ops compile progress")
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()
