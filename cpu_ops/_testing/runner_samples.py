"""One call of each op of vLLM's model runner, with the values that it must leave.

The runner holds the state of three requests. The step has three tokens of request 2, and then one of request 0.
"""

from typing import Any

import torch
from torch import Tensor

from cpu_ops._runtime.library import ops

INF = torch.inf


def i32(values: list[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def unwritten(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """An output filled with 99, which shows the elements that an op leaves alone."""
    return torch.full(shape, 99, dtype=dtype)


STATES, STARTS = torch.tensor([2, 0]), i32([0, 3, 4])
TABLE = i32([[4, 5, 6], [0, 0, 0], [7, 8, 0]])
HISTORY = torch.arange(24, dtype=torch.int32).view(3, 8)
PROMPTS, DONE = i32([4, 1, 5]), i32([5, 0, 1])  # Request 2 is in its prompt, and request 0 decodes.


def calls() -> dict[str, tuple[Any, ...]]:
    """Fresh arguments for each op."""
    logits, none = torch.arange(8.0).repeat(2, 1), i32([0, 0, 0])
    return {
        "gather_block_table": (TABLE, unwritten(3, 3), STATES, i32([3, 0, 2]), 3),
        "compute_slot_mapping": (
            TABLE,
            unwritten(5, dtype=torch.int64),
            STATES,
            STARTS,
            torch.tensor([1, 2, 3, 5]),
            2,
            True,
            -1,
        ),
        "prepare_prefill_inputs": (unwritten(4), unwritten(2, 3), STATES, STARTS, HISTORY, PROMPTS, DONE),
        "prepare_pos_seq_lens": (STATES, STARTS, DONE, unwritten(4, dtype=torch.int64), unwritten(3)),
        "prepare_mrope_positions": (
            unwritten(2, 4, dtype=torch.int64),
            torch.arange(48, dtype=torch.int32).view(6, 8),
            i32([-2, 0, 0]),
            *(STATES, STARTS, PROMPTS, DONE),
        ),
        "combine_sampled_and_draft_tokens": (
            unwritten(4),
            STATES,
            torch.tensor([[50], [51], [52]]),
            STARTS,
            i32([4, 6]),
            PROMPTS,
            torch.zeros(3, 0).long(),
            i32([0, 1, 2]),
            2,
            1,
        ),
        "advance_decode": (
            STATES,
            DONE,
            torch.tensor([[50], [51], [52]]),
            *(unwritten(3), unwritten(3, dtype=torch.int64), unwritten(3)),
        ),
        "post_update": (
            STATES,
            DONE.clone(),
            unwritten(3, 1, dtype=torch.int64),
            i32([[0] * 4] * 3),
            torch.tensor([[1], [3]]),
            i32([0, 1]),
            i32([0, 0]),
            STARTS,
            HISTORY.clone(),
            i32([6, 1, 5]),
        ),
        "get_prompt_logprobs_token_ids": (4, STARTS, STATES, DONE, HISTORY),
        "gumbel_sample": (
            logits,
            STATES,
            torch.tensor([0.0, 1.0, 1.0]),
            torch.arange(3),
            torch.arange(2),
            True,
            False,
            False,
        ),
        "apply_logit_bias": (
            logits.clone(),
            STATES,
            torch.tensor([3, 5]),
            i32([0, 0, 2]),
            i32([[0, 0], [0, 0], [1, 6]]),
            i32([1, 0, 0]),
            i32([[2], [0], [0]]),
            torch.full((3, 1), 0.5),
            i32([7, 0, 4]),
            i32([1, 0, 1]),
            none,
            i32([[7], [0], [6]]),
            False,
        ),
        "top_k_top_p": (logits.clone(), i32([2, 8]), torch.tensor([1.0, 0.9])),
    }


def run(name: str, **changes: Any) -> dict[str, list[Any]]:
    """Calls an op, with `changes` to its arguments. Returns its tensors by name as it leaves them, and its "result"."""
    op = getattr(ops, f"_{name}").default
    arguments = dict(zip((argument.name for argument in op._schema.arguments), calls()[name], strict=True)) | changes
    arguments["result"] = op(**arguments)
    return {key: value.tolist() for key, value in arguments.items() if isinstance(value, torch.Tensor)}


# For each op, the arguments that it changes and its result, as `run` returns them.
EXPECTED: dict[str, dict[str, list[Any]]] = {
    "gather_block_table": {"output": [[7, 8, 99], [4, 5, 6], [0, 0, 0]]},
    "compute_slot_mapping": {"slot_mapping": [15, 16, 17, 13, -1]},
    "prepare_mrope_positions": {"positions": [[33, 34, 35, 3], [41, 42, 43, 3]]},
    "prepare_prefill_inputs": {"input_ids": [17, 18, 19, 99], "next_prefill_tokens": [[99, 99, 20], [99, 99, 0]]},
    "prepare_pos_seq_lens": {"pos": [1, 2, 3, 5], "seq_lens": [4, 6, 0]},
    "combine_sampled_and_draft_tokens": {"input_ids": [99, 99, 99, 50], "result": [2, 3]},
    "advance_decode": {"input_ids": [52, 50, 99], "positions": [1, 5, 99], "seq_lens": [2, 6, 99]},
    "post_update": {
        "num_computed_tokens": [6, 0, 4],
        "last_sampled_tokens": [[3], [99], [99]],
        "output_bin_counts": [[0, 0, 0, 1], [0] * 4, [0] * 4],
        "all_token_ids": [[0, 1, 2, 3, 4, 5, 3, 7], *HISTORY[1:].tolist()],
        "total_len": [7, 1, 5],
    },
    "get_prompt_logprobs_token_ids": {"result": [18, 19, 20, 6]},
    "apply_logit_bias": {"logits": [[-INF, 1, -INF, -INF, -INF, -INF, 6, -INF], [0, 1, 2.5, 3, 4, 5, 6, -INF]]},
    "top_k_top_p": {"logits": [[-INF] * 6 + [6, 7], [-INF] * 5 + [5, 6, 7]]},
}
