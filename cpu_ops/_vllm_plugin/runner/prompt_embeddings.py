"""Serves --enable-prompt-embeds, with which a request may give embeddings in place of its prompt's tokens."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from cpu_ops._vllm_plugin import Wrapper, follows
from cpu_ops._vllm_plugin.refusal import Refusal


def enable(runner: StandaloneCPUModelRunner) -> None:
    if type(runner.model_state).__name__ not in ("DefaultModelState", "MambaHybridModelState"):
        raise Refusal("cpu-ops cannot obey --enable-prompt-embeds for a model that has a text or audio encoder")
    runner.uses_inputs_embeds = True
    if runner.is_first_pp_rank:
        runner.model_state = _WithPromptEmbeddings(runner.model_state)  # type: ignore[assignment]


class _WithPromptEmbeddings(Wrapper):
    """Wraps the runner's model state. The graph is traced once, so every step then passes embeddings to the model."""

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        self._buffer = torch.zeros(state.max_num_tokens, state.inputs_embeds_size, dtype=state.dtype)
        # By request: its embeddings, and at which positions they replace those of its tokens.
        self._prompts: dict[str, tuple[Tensor, Tensor]] = {}

    def add_request(self, req_index: int, request: Any) -> None:
        self.wrapped.add_request(req_index, request)
        if request.prompt_embeds is not None:
            is_token = torch.tensor(request.prompt_is_token_ids or [False] * len(request.prompt_embeds))
            self._prompts[request.req_id] = request.prompt_embeds.to(self._buffer.dtype), ~is_token

    def remove_request(self, req_id: str) -> None:
        self.wrapped.remove_request(req_id)
        self._prompts.pop(req_id, None)

    def dummy_inputs_embeds(self, num_tokens: int) -> Tensor:
        return self._buffer[:num_tokens]

    @follows("vllm.v1.worker.cpu.model_states.default:DefaultModelState.prepare_inputs_embeds")
    def prepare_inputs_embeds(self, encoder_inputs: Any, batch: InputBatch, requests: Any) -> Tensor:
        state, embeddings = self.wrapped, self._buffer[: batch.num_tokens]
        if state.supports_mm_inputs:
            embeddings.copy_(state.prepare_inputs_embeds(encoder_inputs, batch, requests))
        else:
            embeddings.copy_(state.model.embed_input_ids(batch.input_ids))
        for i, request in enumerate(batch.req_ids):
            if request in self._prompts:
                first = int(batch.num_computed_tokens_np[i])
                given, is_given = (
                    x[first : first + int(batch.num_scheduled_tokens[i])] for x in self._prompts[request]
                )
                rows = embeddings[int(batch.query_start_loc_np[i]) :][: len(given)]
                rows[is_given] = given[is_given]
        return embeddings
