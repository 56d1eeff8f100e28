"""What our runner changes in vLLM's."""

import torch

from cpu_ops._runtime import machine
from tests.vllm_plugin.engine import OPTIONS, assert_logprobs_match, generate, in_engine, some_prompts
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import build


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
    result = in_engine(generate_with_min_p, tmp_path, some_prompts(), env=env, dtype="float32", enforce_eager=True)
    assert_logprobs_match(model, result, 2e-4)
    assert result.sampled == [token for token, _ in result.steps[0]]
    assert not result.has_triton
    assert "expert layers, 1 threads" in result.log
    assert result.stance == "default"  # The program's own `torch.compile` still works between steps.


def load_with_draft(folder):
    """Loads the target and the draft in vLLM's Triton runner. It could not run them without vLLM's CPU build."""
    import vllm.triton_utils
    from vllm import EngineArgs
    from vllm.platforms import current_platform
    from vllm.v1.executor.uniproc_executor import UniProcExecutor
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.cpu.buffer_utils import UvaBuffer
    from vllm.v1.worker.gpu import buffer_utils

    from cpu_ops._vllm_plugin import stock_build

    stock_build.is_installed = lambda: True
    vllm.triton_utils.HAS_TRITON = gpu_worker.HAS_TRITON = True
    buffer_utils.UvaBuffer = UvaBuffer
    current_platform.register_triton_kernel_overrides = lambda: None
    draft = {"method": "draft_model", "model": folder, "num_speculative_tokens": 2}
    options = OPTIONS | {"block_size": 32, "enable_prompt_embeds": True}  # Only that runner takes prompt embeddings.
    config = EngineArgs(folder, speculative_config=draft, enforce_eager=True, **options)
    runner = UniProcExecutor(config.create_engine_config()).driver_worker.model_runner
    assert not current_platform.uses_standalone_cpu_model_runner()
    x = torch.ones(1, 96, dtype=runner.model_config.dtype)
    models = runner.get_model(), runner.get_draft_model()
    return {"outputs": [model.model.layers[0].mlp.gate_up_proj(x)[0].detach() for model in models]}


def test_a_draft_model_is_packed_like_its_target(tmp_path):
    build("qwen3", head_dim=32).save_pretrained(tmp_path)
    result = in_process(load_with_draft, str(tmp_path))
    assert torch.equal(*result.outputs)
    assert "18 linear layers" in result.log
