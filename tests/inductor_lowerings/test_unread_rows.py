"""After its last KV write, a graph computes only the rows that will be read, and those keep their bits."""

import pytest
import torch
import torch.nn.functional as F

import cpu_ops
from cpu_ops._ops.attention import note_read_rows
from cpu_ops._testing.samples import PagedBatch
from inductor_lowerings._passes import unread_rows

HEADS, HEAD_SIZE, WIDTH = 2, 16, 32


def decoder(x, weights, cache, slots, table, starts, lengths, rows, row_starts, last_step):
    """Two layers, of which the second borrows the first one's cache."""
    for layer, (qkv, out) in enumerate(weights):
        query, key, value = F.linear(F.rms_norm(x, [WIDTH]), qkv).unflatten(1, (3, HEADS, HEAD_SIZE)).unbind(1)
        if layer == 0:
            cpu_ops.write_kv_cache(key, value, cache, slots)
        noted = note_read_rows(starts, x.shape[0], rows, row_starts)
        heads = cpu_ops.paged_attention(query, cache, table, noted, lengths)
        x = x + F.linear(heads.view(x.shape[0], WIDTH), out).tanh()
    return last_step(x)


def compiled(last_step, monkeypatch):
    """Returns a function of the read rows and their starts, and a list that gets the targets of the graph's tail."""
    tails, find = [], unread_rows._find_tail
    monkeypatch.setattr(unread_rows, "_find_tail", lambda *x: tails.append(find(*x)) or tails[-1])
    batch = PagedBatch([(9, 9), (1, 1), (7, 7)], HEADS, HEADS, HEAD_SIZE, torch.float32)
    weights = [(torch.randn(3 * WIDTH, WIDTH) / 6, torch.randn(WIDTH, WIDTH) / 6) for _ in range(2)]
    x, slots = torch.randn(17, WIDTH), torch.cat(batch.slots)
    torch._dynamo.reset()
    function = torch.compile(decoder, backend="cpu_ops", fullgraph=True)

    def run(rows, row_starts, function=function):
        rows, row_starts = torch.tensor(rows), torch.tensor(row_starts, dtype=torch.int32)
        for tensor in (x, rows):
            torch._dynamo.mark_dynamic(tensor, 0)
        return function(x, weights, batch.cache, slots, *batch.arguments()[2:], rows, row_starts, last_step)

    return run, tails


def linear_ops(tail):
    return sum("linear" in node.name for node in tail)


@pytest.fixture(autouse=True)
def no_cached_graphs():
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def test_only_the_read_rows_are_computed(monkeypatch):
    run, tails = compiled(lambda x: x, monkeypatch)
    some = run([8, 9, 15, 16], [0, 1, 2, 4])
    whole = run(list(range(17)), [0, 9, 10, 17])
    assert [linear_ops(tail) for tail in tails] == [3]
    torch.testing.assert_close(whole, run([0, 1], [0], decoder))
    assert torch.equal(some[[8, 9, 15, 16]], whole[[8, 9, 15, 16]])
    assert some.any(1).sum() == 4


@pytest.mark.parametrize("mixes_rows", [lambda x: x.cumsum(0), lambda x: x - x.mean(0), lambda x: x.flip(0)])
def test_all_that_comes_before_an_op_across_rows_keeps_every_row(mixes_rows, monkeypatch):
    run, tails = compiled(mixes_rows, monkeypatch)
    result = run([8, 9, 16], [0, 1, 2, 3])
    assert [linear_ops(tail) for tail in tails] == [0]
    torch.testing.assert_close(result[[8, 9, 16]], run([0, 1], [0], decoder)[[8, 9, 16]])
