"""Checks of the ops that vLLM's model runner calls round the model: sampling, logit processing and bookkeeping."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cpu_ops._runtime.library import ops
from cpu_ops._testing import runner_samples
from cpu_ops._testing.reference import exact_error


def _sample(logits: Tensor, temperature: float) -> Tensor:
    """Treats the rows as successive positions of one request."""
    request, positions = torch.zeros(len(logits), dtype=torch.int64), torch.arange(len(logits))
    temperatures, seeds = torch.tensor([temperature]), torch.tensor([1])
    return ops._gumbel_sample.default(logits, request, temperatures, seeds, positions, True, False, False)


def draws(dtype: torch.dtype) -> Iterator[float]:
    logits = torch.randn(50, 5003, dtype=dtype)
    logits[0, -1] = 9
    yield exact_error(_sample(logits, temperature=0.0), logits.argmax(1))

    count, vocabulary, temperature = 10_000, 603, 0.7
    logits = (torch.randn(vocabulary) + torch.linspace(0, 3, vocabulary)).to(dtype)
    logits[::7] = -torch.inf
    tokens = _sample(logits.expand(count, -1), temperature)
    shares = torch.stack([(tokens == token).sum() for token in range(vocabulary)]) / count
    yield exact_error(shares[::7].sum(), torch.tensor(0.0))
    # A Kolmogorov-Smirnov test, which a correct sampler would fail for fewer than one seed in 100,000.
    distance = (shares - (logits.double() / temperature).softmax(0)).cumsum(0).abs().max()
    yield distance.item() / (2.5 / count**0.5)


def top_k_top_p(dtype: torch.dtype) -> Iterator[float]:
    """No two logits tie, and each p is halfway through a token's probability, so rounding cannot move a cut."""
    vocabulary, k, kept_by_p = 5003, torch.tensor([1, 7, 50, 2000]), torch.tensor([1, 3, 40, 700])
    ranks = torch.stack([torch.randperm(vocabulary) for _ in k])
    logits = (5 - ranks * (10 / vocabulary)).to(dtype)

    def keeping(counts: Tensor) -> Tensor:
        return logits.where(ranks < counts[:, None], -torch.inf)

    def p_for(candidates: Tensor) -> Tensor:
        weights = candidates.double().softmax(1)
        return (weights * (kept_by_p[:, None] - 0.5 - ranks).clamp(0, 1)).sum(1).float()

    for limits, counts in (((k, None), k), ((None, p_for(logits)), kept_by_p), ((k, p_for(keeping(k))), kept_by_p)):
        ops._top_k_top_p.default(actual := logits.clone(), *limits)
        yield exact_error(actual, keeping(counts))


def _runner_op(name: str) -> float:
    after, expected = runner_samples.run(name), runner_samples.EXPECTED[name]
    return 0 if {key: after[key] for key in expected} == expected else torch.inf


def logit_bias(dtype: torch.dtype) -> Iterator[float]:
    yield _runner_op("apply_logit_bias")


def model_runner(dtype: torch.dtype) -> Iterator[float]:
    yield from (_runner_op(name) for name, expected in runner_samples.EXPECTED.items() if "logits" not in expected)


def ngrams(dtype: torch.dtype) -> Iterator[float]:
    """The text ends in 1 2 3. That has stood before, and 2 3 has stood later than that."""
    text, row_and_end = torch.tensor([[1, 2, 3, 7, 2, 3, 8, 1, 2, 3]], dtype=dtype), torch.tensor([[0, 10]])
    for longest, length_and_sequel in ((5, [3, 3]), (2, [2, 6])):
        yield exact_error(ops._find_ngrams.default(text, row_and_end, longest), torch.tensor([length_and_sequel]))
