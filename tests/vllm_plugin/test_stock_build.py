"""What needs vLLM's own CPU build: served where that is the installed vLLM, and otherwise refused."""

import platform
import re

import pytest
import torch

from cpu_ops._vllm_plugin import stock_build
from tests.vllm_plugin import test_hybrids
from tests.vllm_plugin.engine import OPTIONS, assert_logprobs_match, generate, run_engine, some_prompts
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_platform_class import OURS, outcome, pretend_installed


def test_a_recurrent_state_in_float16_is_borrowed_or_refused_with_the_way_out(tmp_path):
    model = test_hybrids.build("mamba2")
    options = {"dtype": "float32", "max_model_len": 256, "enforce_eager": True, "mamba_ssm_cache_dtype": "float16"}
    result = run_engine(model, tmp_path, **options)
    if stock_build.is_installed():
        assert_logprobs_match(model, result, 2e-2)
    else:
        assert re.search("does not serve a recurrent state in float16 .* install vLLM's own CPU build", result.log)


def choose_with_and_without_sharded_sampling(version, triton):
    import vllm.triton_utils
    from vllm.config import VllmConfig
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    config = VllmConfig()
    pretend_installed(version)
    vllm.triton_utils.HAS_TRITON = triton
    layer = AttentionSelectorConfig(head_size=64, dtype=torch.float32, kv_cache_dtype="auto", block_size=None)

    def choices():
        stock_build.check_config(config)
        current_platform.choose_runner(config)
        return current_platform.uses_standalone_cpu_model_runner(), current_platform.get_attn_backend_cls(None, layer)

    plain = choices()
    config.parallel_config.enable_batch_sharded_sampling = True
    return {"plain": plain, "sharded": outcome(choices)}


@pytest.mark.parametrize(("version", "triton"), [("0.35.0", False), ("0.35.0+cpu", False), ("0.35.0+cpu", True)])
def test_what_our_runner_lacks_gets_the_triton_runner_where_there_is_one(version, triton):
    result = in_process(choose_with_and_without_sharded_sampling, version, triton)
    assert result.plain == (True, OURS)
    if triton:
        assert result.sharded == (False, "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend")
    else:
        assert re.search(r"refused: .*batch-sharded sampling by itself; install .* and triton-cpu", result.sharded)


def serve_as_if_beside_the_stock_build(folder, prompts):
    import vllm

    stock_build.is_installed, platform.machine = lambda: True, lambda: "aarch64"
    return generate(
        vllm.LLM(folder, dtype="float32", enforce_eager=True, mamba_ssm_cache_dtype="float16", **OPTIONS), prompts
    )


def test_a_hybrid_borrows_its_state_layers_and_keeps_our_attention(tmp_path):
    """On ARM, vLLM runs LFM2's convolutions as plain torch code. So they run here without its CPU build."""
    model = test_hybrids.build("lfm2")
    model.save_pretrained(tmp_path)
    result = in_process(serve_as_if_beside_the_stock_build, str(tmp_path), some_prompts())
    assert_logprobs_match(model, result, 2e-4)
    assert "linear layers, 1 attention layers, " in result.log
    assert "1 recurrent layers" not in result.log
