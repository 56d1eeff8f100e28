"""What needs vLLM's own CPU build: served where that is the installed vLLM, and otherwise refused."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from cpu_ops._vllm_plugin import activation, stock_build
from tests.vllm_plugin.engine import SHAPE, assert_logprobs_match, run_engine

OUR_ATTENTION = "cpu_ops._vllm_plugin.attention.backend.PagedAttentionBackend"
STOCK_ATTENTION = "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"
LATENT = {"kv_lora_rank": 512, "q_lora_rank": None, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
MODELS = {
    "multi-head latent attention": ("deepseek_v2", LATENT | {"num_attention_heads": 4, "first_k_dense_replace": 2}),
    "state-space layers": (
        "mamba2",
        {"intermediate_size": 192, "num_heads": 6, "head_dim": 32, "n_groups": 1, "state_size": 16, "chunk_size": 16},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("feature", MODELS)
def test_it_is_borrowed_or_refused_with_the_way_out(feature, tmp_path):
    family, shape = MODELS[feature]
    config = transformers.AutoConfig.for_model(family, **SHAPE | shape)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    result = run_engine(model, tmp_path, dtype="float32", max_model_len=256, enforce_eager=True)
    if stock_build.is_installed():
        assert_logprobs_match(model, result, 2e-3)
        assert "linear layers, 0 attention layers" in result.log
    else:
        assert f"cpu-ops does not serve {feature} by itself; install vLLM's own CPU build beside it" in result.log


@pytest.mark.slow
@pytest.mark.parametrize(("version", "triton"), [("0.35.0", False), ("0.35.0+cpu", False), ("0.35.0+cpu", True)])
def test_speculative_decoding_gets_the_triton_runner_where_there_is_one(version, triton, monkeypatch):
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from cpu_ops._vllm_plugin.platform_class import CpuOpsPlatform

    config = VllmConfig()
    monkeypatch.setattr(activation, "this_host", lambda: activation.Host(version))
    monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", triton)
    monkeypatch.setattr(CpuOpsPlatform, "_uses_triton_runner", None)
    layer = AttentionSelectorConfig(head_size=64, dtype=torch.float32, kv_cache_dtype="auto", block_size=None)

    def choices():
        stock_build.check_config(config)
        CpuOpsPlatform.choose_runner(config)
        return CpuOpsPlatform.uses_standalone_cpu_model_runner(), CpuOpsPlatform.get_attn_backend_cls(None, layer)

    assert choices() == (True, OUR_ATTENTION)
    config.speculative_config = SimpleNamespace()
    if triton:
        assert choices() == (False, STOCK_ATTENTION)
    else:
        with pytest.raises(ValueError, match=r"speculative decoding by itself; install .* build and triton-cpu"):
            choices()
