"""Records small compiled functions, and compares their replays with ordinary calls."""

import functools
import gc
import multiprocessing
import signal
import sys
import weakref

import pytest
import torch

import cpu_ops
from cpu_ops._replay import BufferPool, NotReplayable, record
from cpu_ops._testing.samples import PagedBatch
from inductor_lowerings._backend import compile_graph

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


def compiled(function):
    """A step that calls the compiled graph with no Dynamo in between, as vLLM's does."""
    steps = []

    def backend(graph, inputs):
        steps.append(functools.partial(compile_graph(graph, inputs), *inputs))
        return steps[0].func

    torch.compile(function, backend=backend, fullgraph=True)()
    return steps[0]


class Layer:
    """An attention layer that decodes two requests, with a kernel of Inductor's at each end."""

    def __init__(self):
        self.batch = batch = PagedBatch([(1, 40), (1, 7)], 2, 2, 16, torch.float32)
        batch.cache.nan_to_num_(0)
        self.x, self.weight = torch.randn(2, 32), cpu_ops.pack_weight(torch.randn(96, 32))
        self.slots = torch.stack([slots[-1] for slots in batch.slots])
        self.inputs = [self.x, self.slots, *batch.arguments()[2:]]
        self.step = compiled(self.forward)

    def forward(self):
        query, key, value = cpu_ops.linear(self.x.sin(), self.weight).view(2, 6, 16).split(2, 1)
        cpu_ops.write_kv_cache(key, value, self.batch.cache, self.slots)
        return (cpu_ops.paged_attention(query, *self.batch.arguments()[1:]).tanh(),)


def test_a_replay_reads_the_present_inputs_and_calls_no_op():
    layer = Layer()
    recording = record(layer.step, layer.inputs, BufferPool(), rewind=lambda: None)
    assert (recording.calls, recording.torch_calls) == (5, [])
    [before] = [output.clone() for output in recording.outputs]
    layer.x.normal_()
    layer.batch.seq_lens[0] = 20
    layer.slots[0] = layer.batch.slots[0][19]
    [replayed] = recording.replay()
    assert torch.equal(replayed, layer.step()[0])
    assert not torch.equal(replayed, before)
    assert recording.reads(layer.inputs)
    assert not recording.reads([layer.x.clone(), *layer.inputs[1:]])


def test_layers_share_a_schedule_only_if_it_suits_them_all():
    batch = PagedBatch([(1, 700), (1, 7), (1, 600)], 4, 2, 16, torch.float32)
    queries, metadata = torch.randn(4, 3, 4, 16), batch.arguments()[1:]

    def forward():
        layers = [(queries[0], None), (queries[1], 5), (queries[2], None), (queries[3, :, :2], None)]
        return tuple(cpu_ops.paged_attention(query, *metadata, sliding_window=window) for query, window in layers)

    recording = record(compiled(forward), metadata[1:], BufferPool(), rewind=lambda: None)
    batch.block_table[2, :-8], batch.seq_lens[0] = batch.block_table[0, :-8], 650  # Two now share a prefix.
    assert all(map(torch.equal, recording.replay(), forward()))


@pytest.mark.parametrize(
    ("place", "index", "message"),
    [(1, 1, r"slot_mapping\[1\] is 999"), (2, (0, 1), r"block_table\[0, 1\] is 999"), (4, 1, "999")],
)
def test_a_bad_input_is_refused_before_anything_is_written(place, index, message):
    layer = Layer()
    recording = record(layer.step, layer.inputs, BufferPool())
    cache = layer.batch.cache.clone()
    layer.x.normal_()
    layer.inputs[place][index] = 999
    with pytest.raises(ValueError, match=message):
        recording.replay()
    assert torch.equal(layer.batch.cache, cache)


def test_an_op_with_no_prepared_form_runs_through_torch():
    x, weight = torch.randn(3, 32), cpu_ops.pack_weight(torch.randn(32, 32))
    step = compiled(lambda: (cpu_ops.linear(cpu_ops.linear(x, weight).sort().values, weight) + 1,))
    recording = record(step, [x], BufferPool())
    assert [str(call.op) for call in recording.torch_calls] == ["aten.sort.stable"]
    x.normal_()
    assert torch.equal(recording.replay()[0], step()[0])


def replay_a_strided_input(x, doubled, weight):
    signal.alarm(60)
    torch.set_num_threads(1)
    recording = record(lambda: (cpu_ops.linear(doubled()[0][..., 0], weight),), [x], BufferPool())
    x.normal_()
    assert torch.equal(recording.replay()[0], cpu_ops.linear(x[..., 0] * 2, weight))


@pytest.mark.skipif(sys.platform != "linux", reason="macOS cannot fork a process that has threads")
def test_an_op_that_copies_an_argument_is_replayed_rightly_also_after_a_fork():
    """There, another thread makes the copy."""
    x, weight = torch.randn(3, 32, 2), cpu_ops.pack_weight(torch.randn(32, 32))
    arguments = x, compiled(lambda: x * 2), weight
    child = multiprocessing.get_context("fork").Process(target=replay_a_strided_input, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0


@torch.library.custom_op("cpu_ops_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


def add_one_in_numpy(x):
    x.numpy()[:] += 1
    return x


def test_what_cannot_be_replayed_says_why_and_has_still_run():
    x = torch.randn(8)
    doubled = compiled(lambda: x * 2)
    steps = {
        "does not run through Inductor": lambda: (x * 2 + 1,),
        "calls cpu_ops_tests.opaque": lambda: (opaque(doubled()[0]),),
        "depends on the values in a tensor": lambda: (doubled()[0] + x.isfinite().all().item(),),
        "a replay gave other results": lambda: (add_one_in_numpy(doubled()[0]),),
    }
    for reason, step in steps.items():
        with pytest.raises(NotReplayable, match=reason) as error:
            record(step, [x], BufferPool(), rewind=lambda: None)
        assert torch.equal(error.value.outputs[0], x * 2 + 1)


def test_the_pool_lends_a_buffer_again_only_once_its_tensors_are_gone():
    pool = BufferPool()
    view = pool.empty_strided((100,), (1,), torch.float32)[10:]
    address = view.untyped_storage().data_ptr()
    other = pool.empty_strided((100,), (1,), torch.float32)
    assert other.data_ptr() != address
    del view
    assert pool.empty_strided((200,), (1,), torch.bfloat16).data_ptr() == address


def test_a_recording_keeps_its_pool_alive():
    layer, pool = Layer(), BufferPool()
    recording, reference = record(layer.step, layer.inputs, pool), weakref.ref(pool)
    del pool
    gc.collect()
    assert reference() is not None
    assert torch.equal(recording.replay()[0], layer.step()[0])
