"""Some of the sweep's architectures: those that vLLM alone would get wrong or fail on, and some that are refused."""

import pytest

from tests.sweep import trial
from tests.vllm_plugin.process import in_process

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("architecture", "runner"),
    [
        ("Ernie4_5_MoeForCausalLM", "generate"),
        pytest.param("ColPaliForRetrieval", "pooling", marks=slow),
        pytest.param("Gemma3nForCausalLM", "generate", marks=slow),
        pytest.param("LagunaForCausalLM", "generate", marks=slow),
        pytest.param("LongcatFlashForCausalLM", "generate", marks=slow),
        pytest.param("OlmoHybridForCausalLM", "generate", marks=slow),
        pytest.param("PhiMoEForCausalLM", "generate", marks=slow),
    ],
)
def test_a_mended_architecture_is_right(architecture, runner):
    result = in_process(trial.run, architecture, runner)
    assert result.outcome == trial.SERVED, result.detail


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("DeepseekV32ForCausalLM", "sparse latent attention"),
        pytest.param("KimiLinearForCausalLM", "recurrent layers of the class", marks=slow),
    ],
)
def test_a_refusal_names_its_reason(architecture, reason):
    result = in_process(trial.run, architecture, "generate")
    assert result.outcome == trial.REFUSED, result.detail
    assert reason in result.detail
