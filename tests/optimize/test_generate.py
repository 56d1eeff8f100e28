"""`generate`, and loops of a user's own, against the same model without `optimize`."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import cpu_ops
from tests.optimize.tools import assert_close, batch, events, graphs, is_replayed, twins

SLOW = pytest.mark.slow
GREEDY = {"max_new_tokens": 6, "do_sample": False}


@pytest.fixture(scope="module")
def llama():
    plain, model = twins("llama")
    model.generate(**batch(5), **GREEDY)
    return plain, model


def check_generate(models, inputs, **options):
    results = []
    for model in models:
        torch.manual_seed(1)
        results.append(model.generate(**inputs, **GREEDY | options, return_dict_in_generate=True, output_logits=True))
    assert torch.equal(results[1].sequences, results[0].sequences)
    assert_close(results[1].logits, results[0].logits)
    return results


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3, "max_new_tokens": 12}],
    ids=["greedy", "sampling", "beams"],
)
def test_any_batch_runs_on_the_same_two_graphs_and_our_cache(llama, options):
    before = graphs()
    for lengths in ([1], [7], [2, 2], [123, 5, 128], [4] * 9, [300, 1]):
        check_generate(llama, batch(*lengths, left=True), **options)
    with torch.inference_mode():
        check_generate(llama, batch(3, 9, left=True), **options)
    assert graphs() == before
    names = [event.name for event in events(llama[1].generate, **batch(3, 9, left=True), **GREEDY | options)]
    assert names.count("cpu_ops::_rotary_write") >= 3 * 5  # Every step but the prompt's is replayed.
    assert not {"cpu_ops::_attention_out", "aten::mm"} & set(names)


def test_a_row_has_the_same_bits_in_any_batch(llama):
    inputs, options = batch(9, 4, 30, left=True), GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    together = torch.stack(llama[1].generate(**inputs, **options).logits)
    alone = torch.stack(llama[1].generate(inputs["input_ids"][1:2, -4:], **options).logits)
    assert torch.equal(together[:, 1:2], alone)


def test_the_cache_grows_and_takes_back_drafts(llama):
    check_generate(llama, batch(1020), max_new_tokens=8)
    check_generate(
        llama, {"input_ids": batch(6)["input_ids"].repeat(1, 5)}, prompt_lookup_num_tokens=4, max_new_tokens=20
    )


def test_a_cache_can_be_read_copied_and_continued(llama):
    inputs = batch(37, 9, left=True)
    results = check_generate(llama, inputs)
    more = torch.cat([results[0].sequences, batch(3, 3)["input_ids"]], 1)
    mask = torch.cat([inputs["attention_mask"], torch.ones(2, 9, dtype=torch.long)], 1)
    caches = [copy.deepcopy(results[0].cache), pickle.loads(pickle.dumps(results[1].cache))]
    for theirs, ours in zip(results[0].cache.layers, results[1].cache.layers, strict=True):
        for name in ("keys", "values"):
            assert_close(*(getattr(x, name).transpose(1, 2)[mask[:, :42].bool()] for x in (ours, theirs)))
    tokens = [
        model.generate(more, attention_mask=mask, cache=x, **GREEDY) for model, x in zip(llama, caches, strict=True)
    ]
    assert torch.equal(*tokens)


def test_the_cache_is_read_back_on_every_isa(isa, dtype):
    from cpu_ops._optimize.transformers.pages import Pages

    pages, (keys, values) = Pages([(3, 40)], dtype, keeps_tokens=True), torch.randn(2, 145, 3, 40, dtype=dtype)
    pages.clear(2)
    cpu_ops.write_kv_cache(keys, values, pages.memories[0], pages.append([140, 5], None).slot_mapping)
    assert all(map(torch.equal, pages.read(0), (keys, values)))


def test_a_loop_of_ones_own_survives_a_failed_step_and_a_new_mask(llama):
    tokens, logits = batch(12)["input_ids"], []
    hidden = torch.ones(1, 12, dtype=torch.long).index_fill(1, torch.tensor(2), 0)
    for model in llama:
        steps = [model(tokens[:, :4])]
        cache = steps[0].cache
        for i in range(4, 10):
            with pytest.raises((IndexError, ValueError)):
                model(torch.tensor([[128]]), cache=cache)
            steps.append(model(tokens[:, i : i + 1], cache=cache))
        steps.append(model(tokens[:, 10:], attention_mask=hidden, cache=cache))
        logits.append([step.logits for step in steps])
    assert_close(*logits)


def test_threads_may_generate_side_by_side(llama):
    inputs = [batch(length) for length in (3, 8, 8, 20, 5, 40)]
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(lambda x: llama[1].generate(**x, **GREEDY), inputs))
    assert all(torch.equal(ours, llama[0].generate(**x, **GREEDY)) for ours, x in zip(actual, inputs, strict=True))


def test_replay_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("CPU_OPS_REPLAY", "off")
    assert not is_replayed(twins("llama")[1].generate, **batch(5), **GREEDY)


@pytest.mark.parametrize(
    "name", ["gpt2", *(pytest.param(x, marks=SLOW) for x in ("mistral", "qwen3", "gemma3", "mixtral"))]
)
def test_other_decoders_use_our_cache(name):
    models = twins(name)
    check_generate(models, batch(11, 4, left=True))
    check_generate(models, batch(3), max_new_tokens=12, num_beams=2)
    report = cpu_ops.explain(models[1].generate, **batch(5), **GREEDY)
    assert name == "mixtral" or not report.misses, report
    assert any("paged_attention" in x.name for x in events(models[1].generate, **batch(5), **GREEDY))


def test_gpt2_keeps_the_layout_of_its_checkpoint(tmp_path):
    plain, model = twins("gpt2")
    model.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    model.load_state_dict(loaded)
    for state in (loaded, model.state_dict(), pickle.loads(pickle.dumps(model)).state_dict()):
        torch.testing.assert_close(state, plain.state_dict(), atol=0, rtol=0)


@SLOW
@pytest.mark.parametrize("name", ["gemma2", "lfm2"])
def test_a_decoder_that_cannot_be_packed_keeps_its_own_cache(name):
    models = twins(name)
    check_generate(models, batch(11, 4, left=True))
    before = graphs()
    check_generate(models, batch(9, 12, 6, left=True))
    assert graphs() == before


@SLOW
def test_calls_that_cannot_be_packed_are_right_too(llama):
    check_generate(llama, batch(7, 3))  # Padded on the right.
    check_generate(llama, batch(7, 3, left=True), cache_implementation="static")
    inputs = batch(7, 3)
    assert_close(*(model(**inputs, labels=inputs["input_ids"]).loss for model in llama))


@pytest.mark.parametrize("name", ["whisper", pytest.param("t5", marks=SLOW)])
def test_both_halves_of_an_encoder_and_decoder_are_compiled(name):
    def inputs(*lengths):
        return batch(*lengths) if name == "t5" else {"input_features": torch.randn(len(lengths), 8, 20)}

    models = twins(name)
    check_generate(models, inputs(7, 4))
    before = graphs()
    check_generate(models, inputs(5, 9, 3), max_new_tokens=9)
    assert graphs() == before
    misses = cpu_ops.explain(models[1].generate, **inputs(7, 4), **GREEDY).misses
    assert {miss.op for miss in misses} == (set() if name == "t5" else {"aten::convolution"})


@SLOW
def test_a_real_model_writes_the_same_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    plain = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = hf.AutoTokenizer.from_pretrained(name, padding_side="left")(
        ["The capital of France is", "def fibonacci(n):\n    if n"], padding=True, return_tensors="pt"
    )
    expected = plain.generate(**inputs, **GREEDY | {"max_new_tokens": 24})
    assert torch.equal(cpu_ops.optimize(plain).generate(**inputs, **GREEDY | {"max_new_tokens": 24}), expected)
