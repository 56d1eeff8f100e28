"""The requests of a step that cannot go on. Each gets an error, and the others go on as if it had not been there."""

import dataclasses
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.outputs import RequestError
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu.input_batch import InputBatch

from cpu_ops._vllm_plugin import logger
from cpu_ops._vllm_plugin.runner.output import Output

_ALL_MASKED = RequestError(
    "validation_error",
    "No token is left to sample: allowed_token_ids, logit_bias, bad_words, min_tokens or a grammar rule out all",
)
_NOT_A_NUMBER = RequestError("internal_error", "The model's logits are NaN; a wider --dtype may keep them in range")


class Failures:
    def __init__(self) -> None:
        self._errors: dict[str, RequestError] = {}

    def load_adapters(self, manager: Any, adapters: set[LoRARequest], by_request: dict[str, LoRARequest]) -> set[int]:
        """Returns the ids of those that do not load, as when one has been evicted and its files have gone."""
        failed, present = set(), manager.list_adapters()
        for adapter in sorted(adapters, key=lambda x: x.lora_int_id not in present):  # So as to evict none of these.
            try:
                manager.add_adapter(adapter)
            except Exception as cause:  # Its files may hold anything.
                failed.add(adapter.lora_int_id)
                error = RequestError("validation_error", f"The adapter {adapter.lora_name} does not load: {cause}")
                self._errors |= {request: error for request, its in by_request.items() if its == adapter}
        return failed

    def note_tokenless(self, tokenless: dict[int, bool], batch: InputBatch, num_sampled: list[int]) -> None:
        """`tokenless` is as `sampler.tokenless_rows` gives it. A row of a prompt or of a draft needs no token."""
        for request, row, is_sampled in zip(batch.req_ids, batch.cu_num_logits_np.tolist(), num_sampled, strict=False):
            if is_sampled and row in tokenless:
                self._errors.setdefault(request, _NOT_A_NUMBER if tokenless[row] else _ALL_MASKED)

    def take(self) -> dict[str, RequestError]:
        """The errors of the latest step, by request."""
        errors, self._errors = self._errors, {}
        for request, error in errors.items():
            logger.warning("Request %s fails. %s", request, error.message)
        return errors

    def report(self, output: ModelRunnerOutput | None) -> ModelRunnerOutput | None:
        """Takes what the failed requests have made out of a step's output, and adds their errors."""
        errors = self.take()
        if not (errors and output):
            return output
        for place, request in enumerate(output.req_ids):
            if request in errors:
                output.sampled_token_ids[place : place + 1] = [[]] if output.sampled_token_ids else []
                output.prompt_logprobs_dict.pop(request, None)
                output.prompt_token_id_logprobs_dict.pop(request, None)
                if output.pooler_output:
                    output.pooler_output[place] = None
        return Output(**{x.name: getattr(output, x.name) for x in dataclasses.fields(output)}, errors=errors)
