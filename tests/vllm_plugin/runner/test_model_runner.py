"""What our runner changes in vLLM's."""

import torch

from cpu_ops._runtime import machine
from tests.vllm_plugin.engine import assert_logprobs_match, generate, in_engine, some_prompts
from tests.vllm_plugin.test_models import build

EAGER = {"dtype": "float32", "enforce_eager": True}


def generate_with_min_p(llm, prompts):
    import vllm
    from vllm.triton_utils import HAS_TRITON

    sampling = vllm.SamplingParams(min_p=1, max_tokens=6, ignore_eos=True, detokenize=False)
    [output] = llm.generate({"prompt_token_ids": prompts[0]}, sampling)
    return generate(llm, prompts) | {
        "sampled": list(output.outputs[0].token_ids),
        "has_triton": HAS_TRITON,
        "stance": torch._dynamo.eval_frame._stance.stance,
    }


def test_eager_mode_needs_no_compiler_and_no_triton_even_with_hidden_gpus(tmp_path):
    """vLLM would compile both min-p and this model's router."""
    model = build("deepseek_v3")
    model.save_pretrained(tmp_path)
    env = {"CXX": "no-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    env["VLLM_CPU_NUM_OF_RESERVED_CPU"] = str(len(machine.cores(machine.allowed_cpus())) - 1)  # Leaves one core.
    result = in_engine(generate_with_min_p, tmp_path, some_prompts(), env=env, afresh=True, **EAGER)
    assert_logprobs_match(model, result, 2e-4)
    assert result.sampled == [token for token, _ in result.steps[0]]
    assert not result.has_triton
    assert "expert layers, 1 threads" in result.log
    assert result.stance == "default"  # The program's own `torch.compile` still works between steps.
