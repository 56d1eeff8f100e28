"""The runner's part in what a request may bring with it: prompt embeddings, logits processors and LoRA adapters."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from cpu_ops._vllm_plugin.runner import logits_processors
from cpu_ops._vllm_plugin.runner.prompt_embeddings import WithPromptEmbeddings

_VllmRunner: Any = object  # Tells mypy that the mixin's base classes supply the members that it uses.


class RequestOverrides(_VllmRunner):
    model_state: Any

    def serve_request_features(self) -> None:
        """Called once the model and the sampler exist."""
        self._custom_processors = []
        if self.is_last_pp_rank and logits_processors.are_used(self.model_config):
            self._custom_processors = logits_processors.build(self.vllm_config, self.req_states)
            self.sampler.logits_processors += self._custom_processors
        if self.model_config.enable_prompt_embeds:
            if type(self.model_state).__name__ not in ("DefaultModelState", "MambaHybridModelState"):
                raise ValueError(
                    "cpu-ops cannot obey --enable-prompt-embeds for a model that has a text or audio encoder"
                )
            self.uses_inputs_embeds = True
            if self.is_first_pp_rank:
                self.model_state = WithPromptEmbeddings(self.model_state)

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        if scheduler_output.scheduled_new_reqs:
            for processor in self._custom_processors:
                processor.apply_staged_writes()

    # Either of these may take an adapter of the running batch out of its slot.

    def add_lora(self, lora_request: Any) -> bool:
        self.forget_batch()
        return super().add_lora(lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        self.forget_batch()
        return super().remove_lora(lora_id)
