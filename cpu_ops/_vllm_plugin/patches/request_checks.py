"""Checks each request against the limits of vLLM's CPU sampler. Apply it with a function of a request and its model.

vLLM checks those limits only inside a step, where an error ends the engine. A platform's own check has neither the
model nor the tokens that the front end adds to a request.
Way out: the front end checks them.
"""

import functools
from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _checking(stock: Callable[..., Any], check: Callable[[Any, Any], None]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def process_inputs(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = stock(self, *args, **kwargs)
        check(request, self.model_config)
        return request

    return process_inputs


PATCH = Patch({"vllm.v1.engine.input_processor:InputProcessor.process_inputs": _checking})
