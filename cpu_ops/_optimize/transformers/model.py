"""The `forward` of a Transformers model: it packs the batch if it can, and replays small calls whole."""

import contextvars
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from cpu_ops._optimize.forward import Forward
from cpu_ops._optimize.regions import is_uncompiled
from cpu_ops._optimize.transformers.attention import PackedCall
from cpu_ops._optimize.transformers.packing import Batch, Packer, run_packed
from cpu_ops._optimize.transformers.trial import NotPackable, try_packing
from cpu_ops._optimize.whole_call import WholeCalls
from cpu_ops._replay import Replayer

log = logging.getLogger("cpu_ops.optimize")

# With more tokens than this, the arithmetic hides the Python.
_MOST_REPLAYED_TOKENS = 256

# The code of these packages has no effects that a replay would leave out.
_KNOWN_PACKAGES = ("torch.", "transformers.")


# Only the outermost model of a call may drop its padding, since it may read that of an inner one.
_is_inside = contextvars.ContextVar("cpu_ops_is_inside", default=False)


class Model(Forward):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        parameters = inspect.signature(self.__wrapped__).parameters.values()
        self._names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
        self._whole_calls = WholeCalls(module, _KNOWN_PACKAGES, _captures_outputs)
        self._replayer = Replayer(is_pure=True)
        self._packer: Packer | None = None
        try:
            self._packer = try_packing(module, self.__wrapped__)
        except NotPackable as reason:
            log.info("%s keeps its padding and its own cache, since %s", type(module).__name__, reason)

    def __reduce__(self) -> tuple[Any, ...]:
        return original_forward, (self._to_pickle(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_for_inference(args, kwargs) or _is_inside.get() or is_uncompiled():
            return self.__wrapped__(*args, **kwargs)
        token = _is_inside.set(True)
        try:
            return self._infer(args, kwargs)
        finally:
            _is_inside.reset(token)

    def _infer(self, args: Any, kwargs: Any) -> Any:
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        if "cache" in self._names and "past_key_values" in arguments and "cache" not in arguments:
            arguments["cache"] = arguments.pop("past_key_values")  # Its former name.
        if len(arguments) != len(args) + len(kwargs):
            return self.__wrapped__(*args, **kwargs)  # It raises the error.

        # One mode for all callers gives one set of graphs.
        with torch.inference_mode(False), torch.no_grad():
            if self._packer and (batch := self._packer.pack(arguments)):
                with batch:
                    return self._run_packed(batch)
            if not any(isinstance(x, Cache) for x in arguments.values()):
                return self._run(lambda given: self.__wrapped__(**given), arguments, self._replayer)
        with torch.no_grad():  # The cache may hold inference tensors, which it can update only in that mode.
            return self.__wrapped__(*args, **kwargs)

    def _run(self, function: Callable[[Any], Any], arguments: dict[str, Any], replayer: Replayer, **more: Any) -> Any:
        tokens = arguments.get("input_ids")
        if isinstance(tokens, Tensor) and tokens.numel() > _MOST_REPLAYED_TOKENS:
            return function(arguments)
        return self._whole_calls.call(function, arguments, replayer, **more)

    def _run_packed(self, batch: Batch) -> Any:
        def run(given: dict[str, Any]) -> Any:
            arguments = dict(given)
            call = PackedCall(batch.shape, arguments.pop("layout"), batch.pages.memories)
            return run_packed(self.__wrapped__, arguments, call)

        arguments, state = batch.arguments | {"layout": batch.layout}, batch.state
        if state is None:
            return self._run(run, arguments, batch.pages.replayer)
        if batch.shape[1] > 1:  # Prompts seldom have the same shape twice.
            return run(arguments)
        reads = state.length_reads
        more = {"passed_through": arguments["cache"], "is_repeatable": lambda: state.length_reads == reads}
        return self._run(run, arguments, batch.pages.replayer, **more)


def _captures_outputs(hook: Any) -> bool:
    """These hooks collect `hidden_states`, and so only add to the call's results."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


# A pickle of a whole model names this function. Importing it registers the attention that the model's config names.
def original_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    return forward
