"""vLLM's CPU sampler, with our top-k and top-p, and with a min-p that needs no compiler."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.cpu.sampler import CPUSampler, CPUSamplingStates, CPUWatermarkSampler

from cpu_ops._runtime.library import ops


class SamplingStates(CPUSamplingStates):
    def apply_min_p(self, logits: Tensor, expanded_idx_mapping: Tensor, idx_mapping_np: np.ndarray) -> None:
        """vLLM compiles its version, which slows every start and fails without a C++ compiler."""
        if self.min_p_np[idx_mapping_np].any():
            # A row with a min-p of 0 gets a threshold of minus infinity, and so keeps every token.
            thresholds = logits.amax(1) + self.min_p[expanded_idx_mapping].log()
            logits.masked_fill_(logits < thresholds[:, None], -torch.inf)


class Sampler(CPUSampler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        requests = self.req_states
        self.sampling_states = SamplingStates(requests.max_num_reqs, requests.vocab_size, requests.device)

    def _sample_random(
        self,
        processed_logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        pos: Tensor,
        top_k: Tensor | None,
        top_p: Tensor | None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        """Applies top-k and top-p with our op, and leaves vLLM only the draw. vLLM would sort the whole vocabulary."""
        if top_k is not None or top_p is not None:
            processed_logits = processed_logits.to(torch.float32)
            ops._top_k_top_p.default(processed_logits, top_k, top_p)
        return super()._sample_random(
            processed_logits, expanded_idx_mapping, idx_mapping_np, pos, None, None, *args, **kwargs
        )


class WatermarkSampler(Sampler, CPUWatermarkSampler):
    pass


def replacing(stock: CPUSampler, runner: Any) -> Sampler:
    """Returns our sampler, with the settings of the one that vLLM's runner has built."""
    settings = {
        "vllm_config": runner.vllm_config,
        "max_num_reqs": runner.max_num_reqs,
        "vocab_size": runner.vocab_size,
        "device": runner.device,
        "req_states": stock.req_states,
        "logprobs_mode": stock.logprobs_mode,
        "use_fp64_gumbel": stock.use_fp64_gumbel,
        "enable_trace_replay": stock.trace_replay_state is not None,
        "return_sampling_mask": stock.return_sampling_mask,
    }
    if not isinstance(stock, CPUWatermarkSampler):
        return Sampler(**settings)
    return WatermarkSampler(
        stock.watermarker,
        deduplicate_contexts=stock.deduplicate_contexts,
        deduplicate_contexts_max_history=stock.deduplicate_contexts_max_history,
        **settings,
    )
