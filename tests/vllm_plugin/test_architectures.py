"""vLLM takes other branches on ARM and Power. Here it runs on this CPU, and is told that it is on one of those.

Only vLLM is told: the kernels and Inductor's code are this CPU's. tests/foreign runs the real ones, under emulation.
"""

import sys

import pytest
import torch
import transformers

from tests.vllm_plugin.engine import (
    HEADS,
    OPTIONS,
    SAMPLINGS,
    SHAPE,
    assert_logprobs_match,
    assert_sampling_is_obeyed,
    crowd_of_prompts,
    generate_each,
    with_engine,
)
from tests.vllm_plugin.platform.test_platform_class import build_config
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import configure


def serve_as(architecture, folder, prompts):
    from vllm.platforms.interface import CpuArchEnum, Platform

    Platform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum[architecture])
    return with_engine(generate_and_describe, str(folder), [prompts], dict(OPTIONS))


def generate_and_describe(llm, prompts):
    return generate_each(llm, prompts, SAMPLINGS) | {"dtype": str(llm.model_config.dtype)}


@pytest.mark.parametrize(("architecture", "dtype"), [("ARM", "torch.float16"), ("POWERPC", "torch.bfloat16")])
def test_a_model_is_served_compiled_and_fused(architecture, dtype, tmp_path):
    """vLLM gives Gemma's GELU a kernel of its own on both, which would keep it from being fused.

    On Power it also turns float16 into bfloat16, which shows that it has believed what it was told.
    """
    config = transformers.GemmaConfig(**SHAPE | {"num_hidden_layers": 1}, **HEADS, head_dim=24)
    model = transformers.GemmaForCausalLM(config).eval()
    torch.nn.init.normal_(model.model.norm.weight, mean=-1)  # Otherwise its tied head would only repeat the last token.
    model.bfloat16().half().save_pretrained(tmp_path)
    result = in_process(serve_as, architecture, tmp_path, crowd_of_prompts())
    assert result.dtype == dtype
    assert_logprobs_match(model.float(), result, 0.06)
    assert_sampling_is_obeyed(model, result, SAMPLINGS, 0.06)
    assert "gelu_tanh + gate" in result.graph
    assert "paged_attention" in result.graph


def configure_without(library, folder, backend):
    sys.modules[library] = None  # Python then takes it not to be installed.
    return build_config(folder, structured_outputs_config={"backend": backend})


@pytest.mark.parametrize(("backend", "library"), [("guidance", "llguidance"), ("outlines", "outlines_core")])
def test_a_grammar_back_end_that_power_lacks_is_refused(backend, library, tmp_path):
    configure("qwen3", architectures=["Qwen3ForCausalLM"]).save_pretrained(tmp_path)
    refusal = in_process(configure_without, library, tmp_path, backend).outcome
    assert f"cannot use the {backend} back end for structured output, since {library} is not installed" in refusal
