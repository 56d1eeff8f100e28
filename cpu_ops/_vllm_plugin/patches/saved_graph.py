"""Lets vLLM load the compiled graph that an earlier start saved."""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target


def _add_finalize_loading(stock: Callable[..., Any]) -> Callable[..., Any]:
    def load_compiled_function(*args: Any, **kwargs: Any) -> Any:
        loaded = stock(*args, **kwargs)
        vars(loaded._artifacts.compiled_fn).setdefault("finalize_loading", lambda config: None)
        return loaded

    return load_compiled_function


PATCH = Patch(
    reason="vLLM calls `finalize_loading` on the graph that it has loaded, but only graphs of its GPU back end have "
    "that method. On a CPU the load therefore fails, and every start compiles again.",
    way_out="vLLM calls `finalize_loading` only on its own back end's graphs.",
    targets=[Target("torch.compiler:load_compiled_function", "file, f_globals, external_data", _add_finalize_loading)],
)
