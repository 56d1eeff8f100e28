"""A model is compiled and replayed whether or not its file has vLLM's decorator, unless that would be wrong."""

import pytest

from tests.vllm_plugin.engine import OPTIONS, assert_logprobs_match, generate, some_prompts, with_engine
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import build


def register_undecorated(flaw):
    """Replaces Granite by a model that calls its decorated part as a plain function."""
    import torch
    from vllm import ModelRegistry
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.models.granite import GraniteForCausalLM, GraniteModel
    from vllm.model_executor.models.interfaces import EagleModelMixin

    class Body(torch.nn.Module, EagleModelMixin):
        forward, embed_input_ids = GraniteModel.forward, GraniteModel.embed_input_ids

    class Undecorated(GraniteForCausalLM):
        def load_weights(self, weights):
            loaded, body = super().load_weights(weights), Body()
            vars(body).update({key: x for key, x in vars(self.model).items() if key != "_compiled_callable"})
            self.model = body
            return loaded

    class ReadsTheBatch(Undecorated):
        def forward(self, input_ids, positions, **others):
            states = super().forward(input_ids, positions, **others)
            return states if get_forward_context().attn_metadata else torch.zeros_like(states)

    class BranchesOnValues(Undecorated):
        def forward(self, input_ids, positions, **others):
            return super().forward(input_ids, positions if positions.min() >= 0 else -positions, **others)

    class CallsAGpuOp(Undecorated):
        def forward(self, input_ids, positions, **others):
            return torch.ops._C.rms_norm(super().forward(input_ids, positions, **others))

    classes = {x.__name__: x for x in (Undecorated, ReadsTheBatch, BranchesOnValues, CallsAGpuOp)}
    ModelRegistry.register_model("GraniteForCausalLM", classes[flaw])


def serve(flaw, folder, prompts):
    register_undecorated(flaw)
    return with_engine(generate, folder, [prompts], OPTIONS | {"dtype": "float32"})


@pytest.fixture
def model(tmp_path):
    model = build("granite")
    model.save_pretrained(tmp_path)
    return model


def test_a_model_with_no_decorator_is_fused_and_replayed(model, tmp_path):
    result = in_process(serve, "Undecorated", str(tmp_path), some_prompts())
    assert_logprobs_match(model, result, 2e-4)
    assert result.graph.count("linear + norm + silu + gate") == 2
    assert "Decode steps are replayed" in result.log


@pytest.mark.parametrize(
    ("flaw", "words"),
    [("ReadsTheBatch", "because the model is not compiled"), ("BranchesOnValues", "cannot be traced")],
)
def test_one_that_a_graph_cannot_hold_runs_uncompiled_and_the_log_says_so(flaw, words, model, tmp_path):
    result = in_process(serve, flaw, str(tmp_path), some_prompts())
    assert_logprobs_match(model, result, 2e-4)
    assert words in result.log
    assert result.graph == ""


def test_one_that_calls_a_missing_op_is_refused_by_that_op(model, tmp_path):
    log = in_process(serve, "CallsAGpuOp", str(tmp_path), some_prompts()).log
    assert "Refusal: cpu-ops does not serve this architecture, for which vLLM's model calls the op _C.rms_norm;" in log
