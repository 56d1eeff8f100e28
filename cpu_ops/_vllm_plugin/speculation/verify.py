"""Runs drafts through the model, and keeps those that the model also samples.

A row's logits do not depend on its batch, and a draw depends only on the request's seed and the position. So each row
is sampled just as it would be in a step of its own, and the output is that of decoding without drafts, bit for bit.
"""

from collections.abc import Container

import numpy as np
import torch
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import SamplerOutput
from vllm.v1.worker.cpu.states import CPURequestState

from cpu_ops._vllm_plugin.speculation.draft_model import concatenated_ranges
from cpu_ops._vllm_plugin.speculation.drafts import Draft


def empty_drafts(batch: InputBatch, states: CPURequestState, most: int, period: int | None) -> list[Draft]:
    """Returns one for each request that has been through its prompt, and may generate at least two more tokens.

    If there is a `period`, no step may go past a multiple of that many tokens.
    """
    rows, drafts = batch.idx_mapping_np, []
    columns = (states.total_len.numpy(), states.max_seq_len, states.num_computed_tokens_np, states.prefill_len_np)
    for row, length, limit, computed, prefill in zip(rows.tolist(), *(x[rows].tolist() for x in columns), strict=True):
        room = min(most, min(limit, states.max_model_len) - length - 1, -length % period if period else most)
        if room > 0 and computed >= prefill:
            drafts.append(Draft(row, length, room))
    return drafts


def add_drafts(batch: InputBatch, drafts: dict[str, list[int]], states: CPURequestState) -> None:
    """vLLM gives each request one row of logits. This adds the drafts to the inputs, with a row for each."""
    counts = np.array([1 + len(drafts.get(request, ())) for request in batch.req_ids])
    firsts = batch.query_start_loc_np[1:] - counts
    input_ids, history = batch.input_ids.numpy(), states.all_token_ids.numpy()
    for request, row, first in zip(batch.req_ids, batch.idx_mapping_np, firsts, strict=True):
        if tokens := drafts.get(request):
            last = history[row, batch.positions.numpy()[first]]
            # The scheduler pads with -1, which is never sampled. Any token will do as its input.
            input_ids[first : first + 1 + len(tokens)] = [last, *(max(token, 0) for token in tokens)]
    batch.logits_indices = torch.from_numpy(concatenated_ranges(firsts, counts))
    batch.cu_num_logits_np = np.concatenate([[0], counts.cumsum()], dtype=np.int32)
    batch.cu_num_logits = torch.from_numpy(batch.cu_num_logits_np)
    batch.expanded_idx_mapping = torch.from_numpy(batch.idx_mapping_np.repeat(counts))
    batch.expanded_local_pos = torch.from_numpy(concatenated_ranges(0 * counts, counts).astype(np.int32))


def keep_agreeing(
    output: SamplerOutput, batch: InputBatch, drafts: dict[str, list[int]], tokenless: Container[int]
) -> None:
    """Takes a sample for every row of logits. Each request keeps those that equal its drafts, and one more.

    It stops before a row in `tokenless`, which then fails in a step of its own, unless the answer has ended by then.
    """
    samples, starts = output.sampled_token_ids.view(-1).tolist(), batch.cu_num_logits_np.tolist()
    kept, rejected = output.num_sampled.tolist()[: batch.num_reqs], [0] * batch.num_reqs
    tokens = np.zeros((batch.num_reqs, 1 + max(map(len, drafts.values()))), np.int64)
    for place, request in enumerate(batch.req_ids):
        own = samples[starts[place] : starts[place + 1]]
        tokens[place, : len(own)] = own
        if guesses := drafts.get(request):
            ends = (i for i, guess in enumerate(guesses) if guess != own[i] or starts[place] + i + 1 in tokenless)
            agreeing = next(ends, len(guesses))
            kept[place], rejected[place] = agreeing + 1, len(guesses) - agreeing
    output.sampled_token_ids = torch.from_numpy(tokens)
    output.num_sampled, output.num_rejected = torch.tensor([kept, rejected], dtype=torch.int32)
