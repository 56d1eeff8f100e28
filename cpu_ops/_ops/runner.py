"""The ops that vLLM's runner calls, for its bookkeeping and sampling. Only those that return a tensor need a fake."""

from typing import Any

import torch
from torch import Tensor

from cpu_ops._runtime.library import fake, schemas

# Each takes the mapping from a batch's rows to those of the runner's tables.
NAMES = [name for name, schema in schemas().items() if any(x.name.endswith("idx_mapping") for x in schema.arguments)]


@fake("_gumbel_sample", returns_floats=False)
def _(logits: Tensor, *args: object) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


@fake("_get_prompt_logprobs_token_ids", returns_floats=False)
def _(num_tokens: int, query_start_loc: Tensor, *args: object) -> Tensor:
    return query_start_loc.new_empty(num_tokens, dtype=torch.int64)


@fake("_combine_sampled_and_draft_tokens", returns_floats=False)
def _(input_ids: Tensor, *args: Any) -> Tensor:
    *_, num_logits, _num_new_sampled_tokens = args
    return input_ids.new_empty(num_logits, dtype=torch.int64)
