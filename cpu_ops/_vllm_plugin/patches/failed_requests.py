"""Lets a step fail single requests: those in the `errors` of its output, as runner/failures.py makes it.

vLLM's runner can only raise, which ends the engine. Its scheduler has a way to fail a request whose grammar does not
compile, and this takes that way.
Way out: ModelRunnerOutput has such a field.
"""

from collections.abc import Callable
from typing import Any

from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _failing_requests(stock: Callable[..., Any]) -> Callable[..., Any]:
    def update_from_output(self: Any, step: Any, output: Any) -> Any:
        if not (errors := getattr(output, "errors", None)):
            return stock(self, step, output)
        for request in errors.keys() & self.requests.keys():
            # It may have run without its adapter, so no other request may take its blocks from the prefix cache.
            groups = self.kv_cache_manager.get_block_ids(request)
            self.kv_cache_manager.evict_blocks({block for group in groups for block in group})
            self.grammar_compile_error_reqs[request] = errors[request]
        by_client = stock(self, step, output)
        for answer in (x for answers in by_client.values() for x in answers.outputs if x.error):
            answer.stop_reason = answer.error.message  # The `LLM` class shows this, and not the error.
        return by_client

    return update_from_output


PATCH = Patch({"vllm.v1.core.sched.scheduler:Scheduler.update_from_output": _failing_requests})
