"""vLLM's CPU sampler, with our top-k and top-p, a min-p that needs no compiler, and a shortcut for plain draws."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import CPUSampler, CPUSamplingStates, CPUWatermarkSampler, SamplerOutput

from cpu_ops._runtime.library import ops
from cpu_ops._vllm_plugin import follows


class SamplingStates(CPUSamplingStates):
    def __init__(self, max_num_reqs: int, *args: Any) -> None:
        super().__init__(max_num_reqs, *args)
        self.reshapes_distribution = np.zeros(max_num_reqs, dtype=bool)  # By temperature, min-p, top-k or top-p.

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """Keeps its answer from the sampler, which can then tell whether anything else needs the request's logits."""
        self.reshapes_distribution[req_idx] = super().add_request(req_idx, sampling_params)
        return False

    def apply_min_p(self, logits: Tensor, expanded_idx_mapping: Tensor, idx_mapping_np: np.ndarray) -> None:
        """vLLM compiles its version, which slows every start and fails without a C++ compiler."""
        if self.min_p_np[idx_mapping_np].any():
            # A row with a min-p of 0 gets a threshold of minus infinity, and so keeps every token.
            thresholds = logits.amax(1) + self.min_p[expanded_idx_mapping].log()
            logits.masked_fill_(logits < thresholds[:, None], -torch.inf)


def tokenless_rows(tokens: Tensor, logits: Tensor) -> dict[int, bool]:
    """The rows that had no token to draw, and so have token 0. Each says whether that is for NaN, and not for masks."""
    rows = [row for row, token in enumerate(tokens.tolist()) if token in (0, [0])]
    return {row: bool(logits[row].isnan().any()) for row in rows if not logits[row, 0] > -torch.inf}


class Draw:
    """Samples for a decode batch that needs no more than temperature, top-k and top-p. It gives the sampler's tokens.

    All that depends only on the requests is worked out once, so that a step takes one to four calls.
    """

    def __init__(self, states: CPUSamplingStates, rows: np.ndarray, positions: Tensor) -> None:
        """Takes, for each row of logits, its request's row in the runner's tables, and its token's position."""
        indices = torch.from_numpy(rows)
        self._arguments = (indices, states.temperature, states.seeds, positions, False, False, False)
        self._top_k, self._top_p = states.get_top_k_top_p(indices, rows)
        self._divisors = None
        if not np.isin(temperatures := states.temperature_np[rows], (0, 1)).all():
            self._divisors = torch.from_numpy(np.where(temperatures == 0, np.float32(1), temperatures))[:, None]
        self._ones, self._zeros = (torch.full((len(rows),), x, dtype=torch.int32) for x in (1, 0))

    @follows("vllm.v1.worker.cpu.sampler:CPUSampler.__call__", "vllm.v1.worker.cpu.sampler:CPUSampler.sample")
    def __call__(self, logits: Tensor) -> SamplerOutput:
        if self._divisors is not None:
            logits = logits / self._divisors  # This also widens them to float32.
        if self._top_k is not None or self._top_p is not None:
            logits = logits.float()
            ops._top_k_top_p.default(logits, self._top_k, self._top_p)
        tokens = ops._gumbel_sample.default(logits, *self._arguments)
        return SamplerOutput(tokens.view(-1, 1), None, None, self._ones, self._zeros)


class Sampler(CPUSampler):
    sampling_states: SamplingStates

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        requests = self.req_states
        self.sampling_states = SamplingStates(requests.max_num_reqs, requests.vocab_size, requests.device)
        self._has_processors = np.zeros(requests.max_num_reqs, dtype=bool)  # Penalties, biases, budgets and the like.
        self.tokenless: dict[int, bool] = {}  # Of the latest call.

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        super().add_request(req_idx, sampling_params)
        self._has_processors[req_idx] = self.needs_logits_processing[req_idx]
        self.needs_logits_processing[req_idx] |= self.sampling_states.reshapes_distribution[req_idx]

    def draw_for(self, batch: InputBatch) -> Draw | None:
        """The shortcut for a batch in which every request decodes, or None if it needs the whole sampler."""
        rows = batch.idx_mapping_np
        if self.compute_nans or self.return_sampling_mask or self.trace_replay_state or self.get_logprobs_dims(rows):
            return None
        if self._has_processors[rows].any() or self.sampling_states.min_p_np[rows].any():
            return None
        return Draw(self.sampling_states, batch.expanded_idx_mapping.numpy(), batch.positions)

    def _sample_random(
        self,
        processed_logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        pos: Tensor,
        top_k: Tensor | None,
        top_p: Tensor | None,
        use_fused_sampler: bool,
    ) -> tuple[Tensor, Tensor]:
        """Applies top-k and top-p with our op, and leaves vLLM only the draw. Its own op is only in its CPU build."""
        if top_k is not None or top_p is not None:
            processed_logits = processed_logits.to(torch.float32)
            ops._top_k_top_p.default(processed_logits, top_k, top_p)
        tokens, processed_logits = super()._sample_random(
            processed_logits, expanded_idx_mapping, idx_mapping_np, pos, None, None, use_fused_sampler
        )
        self.tokenless = tokenless_rows(tokens, processed_logits)
        return tokens, processed_logits


class WatermarkSampler(Sampler, CPUWatermarkSampler):
    def draw_for(self, batch: InputBatch) -> None:
        return None
