"""Makes the logprobs, the ranks and the likeliest tokens of a row the same in any batch.

vLLM compiles the first two once for one row and once for several, and the two kernels add in different orders. It
takes the batch's largest number of likeliest tokens from `torch.topk`, which orders ties by that number. The sampler
and the prompt logprobs call all three as module globals, so no subclass can replace them.
Way out: they become methods of the sampler, or batch-invariant.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from cpu_ops._vllm_plugin.patches.mechanism import Patch, with_value


def _logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float32).gather(-1, token_ids.long())


def _ranks(logits: Tensor, token_ids: Tensor) -> Tensor:
    return (logits >= logits.gather(-1, token_ids[:, None])).count_nonzero(-1)


def likeliest(logits: Tensor, count: int) -> Tensor:
    """The first `count` tokens of each row, by falling logit and then by rising id."""
    least = logits.topk(count).values[:, -1:]
    rows, tokens = (~(logits < least)).nonzero(as_tuple=True)  # At least `count` of each row, also with NaN.
    order = logits[rows, tokens].argsort(descending=True, stable=True)
    order = order[rows[order].argsort(stable=True)]
    starts = torch.searchsorted(rows.contiguous(), torch.arange(len(logits)))
    return tokens[order[starts[:, None] + torch.arange(count)]]


class _OrderingTies(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return SimpleNamespace(indices=likeliest(*args)) if func is torch.topk else func(*args, **kwargs or {})


def _ordering_ties(stock: Callable[..., Any]) -> Callable[..., Any]:
    def top_scores(logits: Tensor, count: int, *args: Any, **kwargs: Any) -> Any:
        with _OrderingTies():
            return stock(logits, min(count, logits.shape[1]), *args, **kwargs)

    return top_scores


PATCH = Patch(
    {
        "vllm.v1.worker.cpu.logprob:compute_token_logprobs": with_value(_logprobs),
        "vllm.v1.worker.cpu.logprob:_compute_token_ranks": with_value(_ranks),
        "vllm.v1.worker.cpu.logprob:compute_topk_scores": _ordering_ties,
        "vllm.v1.worker.cpu.sampler:compute_topk_scores": _ordering_ties,
    }
)
