"""Lets vLLM save a compiled graph, and load the one that an earlier start saved.

vLLM calls `finalize_loading` on the graph that it has loaded, but only graphs of its GPU back end have that method.
And torch pickles a function by its name, which fails for one under a decorator, as the `forward` of every model of
Transformers is. Either way, every start compiles again.
Way out: vLLM calls `finalize_loading` only on its own back end's graphs, and torch pickles decorated functions.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _add_finalize_loading(stock: Callable[..., Any]) -> Callable[..., Any]:
    def load_compiled_function(*args: Any, **kwargs: Any) -> Any:
        loaded = stock(*args, **kwargs)
        vars(loaded._artifacts.compiled_fn).setdefault("finalize_loading", lambda config: None)
        return loaded

    return load_compiled_function


def _wrapper_chain(module: str, qualified_name: str) -> list[Any]:
    """The function of this name, the one that it decorates, and so on."""
    chain = [functools.reduce(getattr, qualified_name.split("."), importlib.import_module(module))]
    while hasattr(chain[-1], "__wrapped__"):
        chain.append(chain[-1].__wrapped__)
    return chain


def decorated_function(module: str, qualified_name: str, depth: int) -> Any:
    """Saved graphs name this function."""
    return _wrapper_chain(module, qualified_name)[depth]


def _pickle_decorated_functions(stock: Callable[..., Any]) -> Callable[..., Any]:
    def reducer_override(self: Any, obj: Any) -> Any:
        if inspect.isfunction(obj) and obj.__name__ == "forward" and "<" not in obj.__qualname__:
            name = obj.__module__, obj.__qualname__
            if obj in (chain := _wrapper_chain(*name)):
                return decorated_function, (*name, chain.index(obj))
        return stock(self, obj)

    return reducer_override


PATCH = Patch(
    {
        "torch.compiler:load_compiled_function": _add_finalize_loading,
        "torch._dynamo.aot_compile:AOTCompilePickler.reducer_override": _pickle_decorated_functions,
    }
)
