import copy
import pickle

import pytest
import torch
from torch import nn

import cpu_ops
from tests.optimize.tools import assert_close, batch, events, graphs, is_replayed, twins


@pytest.fixture(scope="module")
def bert():
    plain, model = twins("bert")
    for length in (1, 5):
        model(**batch(length))
    return plain, model


def check(models, inputs, **options):
    expected, actual = (model(**inputs, **options) for model in models)
    for name, theirs in expected.items():
        for x, y in zip(*(z if isinstance(z, tuple) else [z] for z in (actual[name], theirs)), strict=True):
            real = inputs["attention_mask"].bool() if y.dim() == 3 else slice(None)
            assert_close(x[real], y[real])
            assert not x.requires_grad


def test_any_batch_runs_on_the_same_graphs_without_its_padding(bert):
    before = graphs()
    for lengths in ([200, 31] * 4, [1], [14], [3, 3], [9, 2, 5], [2, 5, 9]):
        for _ in range(4):  # As usual, recorded, and replayed.
            check(bert, batch(*lengths))
    assert graphs() == before
    linears = [x for x in events(bert[1], **batch(300, 2, 11)) if x.name == "cpu_ops::_linear_out"]
    assert {tuple(x.input_shapes[0][:2]) for x in linears} == {(1, 313)}
    assert is_replayed(bert[1], **batch(5, 9, 2))


def test_results_are_the_callers_own(bert):
    results = [(x := batch(6), bert[1](**x).last_hidden_state) for _ in range(5)]
    for inputs, result in results:
        assert_close(result, bert[0](**inputs).last_hidden_state)


def test_hidden_states_of_every_layer_are_returned(bert):
    for _ in range(4):
        check(bert, batch(7, 3), output_hidden_states=True)


def double(_module, _inputs, output):
    return output * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.encoder.layer[1].output.dense.weight.mul_(2),
        lambda model: model.state_dict()["encoder.layer.1.output.dense.weight"].mul_(2),
        lambda model: model.encoder.layer[1].output.LayerNorm.weight.mul_(2),
        lambda model: setattr(model.embeddings.LayerNorm.bias, "data", torch.ones(64)),
        lambda model: setattr(model.embeddings.LayerNorm, "eps", 0.5),
        lambda model: setattr(model.pooler, "activation", nn.ReLU()),
        lambda model: model.embeddings.register_forward_hook(double),
        lambda model: model.encoder.layer[2].register_forward_hook(double),
        lambda model: model.encoder.layer[2].intermediate.register_forward_hook(double),
        lambda model: model.encoder.layer.__delitem__(1),
        lambda model: setattr(model.pooler.dense, "forward", torch.neg),
        lambda model: setattr(model.pooler.dense.weight, "data", model.encoder.layer[0].attention.self.key.weight),
    ],
    ids=[
        "packed",
        "state_dict",
        "plain",
        "data",
        "attribute",
        "module",
        "hook",
        "block hook",
        "inner hook",
        "layer",
        "forward",
        "shared",
    ],
)
def test_a_change_to_the_model_is_seen(change):
    models, inputs = twins("bert"), batch(6, 2)
    for _ in range(2):
        before = models[1](**inputs).pooler_output
    assert is_replayed(models[1], **inputs)
    with torch.no_grad():
        for model in models:
            change(model)
    for _ in range(3):
        check(models, inputs)
    assert not torch.equal(models[1](**inputs).pooler_output, before)


def test_python_that_reads_values_is_not_replayed(bert, monkeypatch):
    embeddings = type(bert[0].embeddings)
    usual = embeddings.forward
    monkeypatch.setattr(embeddings, "forward", lambda self, **x: usual(self, **x) * x["input_ids"].tolist()[0][0] / 64)
    for _ in range(4):
        check(bert, batch(17))


def test_python_that_branches_on_a_value_takes_either_way(bert, monkeypatch):
    embeddings = type(bert[0].embeddings)
    usual = embeddings.forward
    monkeypatch.setattr(
        embeddings, "forward", lambda self, **x: usual(self, **x) * (2 if x["input_ids"][0, 0] > 9 else 1)
    )
    for first in (5, 5, 50, 5):
        inputs = batch(18)
        inputs["input_ids"][0, 0] = first
        check(bert, inputs)
    assert is_replayed(bert[1], **inputs)


def test_a_copy_is_an_ordinary_model_and_can_be_optimised():
    bert, inputs = twins("bert"), batch(5, 2)
    for twin in (copy.deepcopy(bert[1]), pickle.loads(pickle.dumps(bert[1]))):
        with torch.no_grad():
            check((bert[0], twin), inputs)
    check((bert[0], cpu_ops.optimize(cpu_ops.optimize(twin))), inputs)


def test_the_gradient_of_an_input_is_still_given(bert):
    x = torch.randn(1, 4, 64, requires_grad=True)
    with pytest.warns(UserWarning, match="a gradient is needed"):
        gradients = [torch.autograd.grad(model(inputs_embeds=x).pooler_output.sum(), x) for model in bert]
    assert_close(*gradients)


def test_a_vision_model_runs_wholly_on_our_ops():
    plain, model = twins("vit")
    for _ in range(4):
        images = torch.randn(2, 3, 16, 16)
        assert_close(model(images).logits, plain(images).logits)
    report = cpu_ops.explain(model, images)
    assert (report.our_matmuls, report.misses) == (1 + 3 * 7 + 1, [])
    assert is_replayed(model, images)


@pytest.mark.parametrize("name", [pytest.param("roberta", marks=pytest.mark.slow), "mpnet"])
def test_other_encoders_run_wholly_on_our_ops(name):
    """MPNet compiles a graph while a call is being recorded, and that graph's first run reads `Parameter.data`."""
    models = twins(name)
    for lengths in [(7, 3), (7, 7)] * 3:
        check(models, batch(*lengths))
    assert not cpu_ops.explain(models[1], **batch(7, 3)).misses


@pytest.mark.parametrize(
    ("quantize", "cosine"), [(None, 0.999999), ("int12", 0.9999), pytest.param("int8", 0.999, marks=pytest.mark.slow)]
)
def test_a_model_of_sentence_transformers(quantize, cosine):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = ["A cat sits on the mat.", "Prices rose by two per cent in March, the bank said on Tuesday.", "Hi"]
    expected = model.encode(texts, convert_to_tensor=True)
    report = cpu_ops.explain(cpu_ops.optimize(model, quantize=quantize).encode, texts, convert_to_tensor=True)
    assert torch.cosine_similarity(report.result, expected).min() > cosine
    assert (report.our_matmuls, report.misses) == (6 * 7 + 1, [])


@pytest.mark.slow
def test_a_reranker_of_sentence_transformers():
    from sentence_transformers import CrossEncoder

    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    pairs = [("Where is Paris?", "Paris is the capital of France."), ("Where is Paris?", "Cats purr.")]
    expected = model.predict(pairs)
    report = cpu_ops.explain(cpu_ops.optimize(model).predict, pairs)
    assert_close(report.result, expected)
    assert not report.misses
