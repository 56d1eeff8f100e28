"""Some of the sweep's architectures: those that vLLM alone would get wrong or fail on, and some that are refused."""

import pytest

from tests.cases import slow_among
from tests.sweep import trial
from tests.vllm_plugin.process import in_process


@pytest.mark.parametrize(
    ("architecture", "runner"),
    [
        ("Ernie4_5_MoeForCausalLM", "generate"),
        ("ColPaliForRetrieval", "pooling"),
        ("Gemma3nForCausalLM", "generate"),
        ("LagunaForCausalLM", "generate"),
        ("LongcatFlashForCausalLM", "generate"),
        ("OlmoHybridForCausalLM", "generate"),
        ("PhiMoEForCausalLM", "generate"),
    ],
)
def test_a_mended_architecture_is_right(architecture, runner):
    result = in_process(trial.run, architecture, runner, True)
    assert result.outcome == trial.SERVED, result.detail


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("DeepseekV32ForCausalLM", "sparse latent attention"),
        ("ZayaForCausalLM", "whose model state vLLM has only for GPUs"),
    ],
)
def test_a_refusal_names_its_reason(architecture, reason):
    result = in_process(trial.run, architecture, "generate", True)
    assert result.outcome == trial.REFUSED, result.detail
    assert reason in result.detail


@pytest.mark.parametrize("architecture", slow_among(["Gemma3nForCausalLM", "Llama4ForCausalLM"], "Gemma3nForCausalLM"))
def test_an_architecture_with_unusual_steps_is_right_when_compiled(architecture):
    """The first has linear layers on strided inputs. The second makes new tensors for its attention at each step."""
    result = in_process(trial.run, architecture, "generate")
    assert result.outcome == trial.SERVED, result.detail


@pytest.mark.parametrize(
    ("eager", "report"), [(False, (True, "compiled, replayed")), (True, (False, "not compiled, not replayed"))]
)
def test_it_tells_how_a_model_ran(eager, report):
    assert trial.how_it_ran(in_process(trial.run, "GPT2LMHeadModel", "generate", eager).log, "generate") == report
