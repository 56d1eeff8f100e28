"""The ops that vLLM's runner calls, on the sample calls that `cpu-ops check` also uses."""

import pytest
import torch

from cpu_ops._ops import runner
from cpu_ops._runtime.library import ops
from cpu_ops._testing.runner_samples import EXPECTED, INF, calls, i32, run


@pytest.mark.parametrize(("name", "expected"), EXPECTED.items())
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


@pytest.mark.parametrize("name", [*(name[1:] for name in runner.NAMES), "top_k_top_p"])
def test_opcheck(name):
    assert set(torch.library.opcheck(getattr(ops, f"_{name}").default, calls()[name]).values()) == {"SUCCESS"}
