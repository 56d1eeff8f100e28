"""The runner's ops, on a state of three requests of which a step has the last and the first."""

import pytest
import torch

from cpu_ops._runtime.library import ops
from cpu_ops._vllm_plugin import stock_ops

INF = torch.inf


def i32(values):
    return torch.tensor(values, dtype=torch.int32)


def blank(*shape, dtype=torch.int32):
    return torch.full(shape, 99, dtype=dtype)


STATES, STARTS = torch.tensor([2, 0]), i32([0, 3, 4])
TABLE = i32([[4, 5, 6], [0, 0, 0], [7, 8, 0]])
HISTORY = torch.arange(24, dtype=torch.int32).view(3, 8)
PROMPTS, DONE = i32([4, 1, 5]), i32([5, 0, 1])  # Request 2 is in its prompt, and request 0 decodes.


def calls():
    """Fresh arguments for each op."""
    logits, none = torch.arange(8.0).repeat(2, 1), i32([0, 0, 0])
    return {
        "gather_block_table": (TABLE, blank(3, 3), STATES, i32([3, 0, 2]), 3),
        "compute_slot_mapping": (
            TABLE,
            blank(5, dtype=torch.int64),
            STATES,
            STARTS,
            torch.tensor([1, 2, 3, 5]),
            2,
            True,
            -1,
        ),
        "prepare_prefill_inputs": (blank(4), blank(2, 3), STATES, STARTS, HISTORY, PROMPTS, DONE),
        "prepare_pos_seq_lens": (STATES, STARTS, DONE, blank(4, dtype=torch.int64), blank(3)),
        "prepare_mrope_positions": (
            blank(2, 4, dtype=torch.int64),
            torch.arange(48, dtype=torch.int32).view(6, 8),
            i32([-2, 0, 0]),
            *(STATES, STARTS, PROMPTS, DONE),
        ),
        "combine_sampled_and_draft_tokens": (
            blank(4),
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
        "post_update": (
            STATES,
            DONE.clone(),
            blank(3, 1, dtype=torch.int64),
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


def run(name, **changes):
    """Returns the arguments by name as the op leaves them, and its result."""
    op = getattr(ops, f"_{name}").default
    arguments = dict(zip((argument.name for argument in op._schema.arguments), calls()[name], strict=True)) | changes
    arguments["result"] = op(**arguments)
    return {key: value.tolist() for key, value in arguments.items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "gather_block_table": {"output": [[7, 8, 99], [4, 5, 6], [0, 0, 0]]},
        "compute_slot_mapping": {"slot_mapping": [15, 16, 17, 13, -1]},
        "prepare_mrope_positions": {"positions": [[33, 34, 35, 3], [41, 42, 43, 3]]},
        "prepare_prefill_inputs": {"input_ids": [17, 18, 19, 99], "next_prefill_tokens": [[99, 99, 20], [99, 99, 0]]},
        "prepare_pos_seq_lens": {"pos": [1, 2, 3, 5], "seq_lens": [4, 6, 0]},
        "combine_sampled_and_draft_tokens": {"input_ids": [99, 99, 99, 50], "result": [2, 3]},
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
    }.items(),
)
def test_an_op_does_its_bookkeeping(name, expected):
    after = run(name)
    assert {key: after[key] for key in expected} == expected


def test_stop_tokens_come_back_if_nothing_else_is_left():
    changes = {
        "num_allowed_token_ids": i32([0, 0, 1]),
        "stop_token_ids": i32([[7], [0], [1]]),
        "min_lens": i32([0, 0, 9]),
    }
    assert max(run("apply_logit_bias", **changes)["logits"][0]) == -INF
    assert (
        run("apply_logit_bias", **changes, check_all_masked_rows=True, restore_when_all_masked=i32([0, 0, 1]))[
            "logits"
        ][0][1]
        == 1
    )


def test_an_index_outside_the_state_is_refused_by_name():
    with pytest.raises(ValueError, match=r"num_blocks has shape \[3\], but \[3, 0\] is needed"):
        run("gather_block_table", idx_mapping=torch.tensor([3]))


def test_samples_follow_the_softmax_and_depend_on_seed_and_position_alone(isa, dtype):
    draws, logits = 20000, torch.tensor([1.0, -INF, 0.0, 3.0, 2.0], dtype=dtype)
    states, positions = torch.arange(draws) % 100, torch.arange(draws) // 100

    def sample(rows, temperature=2.0):
        state = (torch.full((100,), temperature), torch.arange(100))
        return ops._gumbel_sample(
            logits.expand(draws, -1)[rows], states[rows], *state, positions[rows], True, False, False
        )

    tokens, expected = sample(slice(None)), (logits.double() / 2).softmax(0) * draws
    assert ((tokens.bincount() - expected).abs() <= 4 * expected.sqrt()).all()
    assert torch.equal(sample(slice(777, 800)), tokens[777:800])
    assert sample(slice(50), temperature=0.0).tolist() == [3] * 50


@pytest.mark.native
def test_top_k_and_top_p_agree_with_vllm():
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits, k, p = torch.randn(6, 5000) * 4, i32([1, 7, 50, 5000, 5000, 300]), torch.tensor([1, 0.5, 0.9, 0.8, 0.01, 1])
    expected = apply_top_k_top_p_pytorch(logits.clone(), k, p)
    ops._top_k_top_p(logits, k, p)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("name", [*stock_ops.RUNNER_OPS, "top_k_top_p"])
def test_opcheck(name):
    assert set(torch.library.opcheck(getattr(ops, f"_{name}").default, calls()[name]).values()) == {"SUCCESS"}
