"""Computes logprobs and ranks with torch's eager ops, whose result for a row does not depend on the batch.

vLLM compiles these functions once for one row and once for several, and the two kernels add in different orders. The
sampler and the prompt logprobs both call them as module globals, so no subclass can replace them.
Way out: they become methods of the sampler, or stop being compiled.
"""

import torch
from torch import Tensor

from cpu_ops._vllm_plugin.patches.mechanism import Patch, with_value


def _logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float32).gather(-1, token_ids.long())


def _ranks(logits: Tensor, token_ids: Tensor) -> Tensor:
    return (logits >= logits.gather(-1, token_ids[:, None])).count_nonzero(-1)


PATCH = Patch(
    {
        "vllm.v1.worker.cpu.logprob:compute_token_logprobs": with_value(_logprobs),
        "vllm.v1.worker.cpu.logprob:_compute_token_ranks": with_value(_ranks),
    }
)
