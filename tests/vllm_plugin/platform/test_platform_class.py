"""What the platform decides from a configuration or from one layer's description, with no engine."""

import pytest
import torch

from cpu_ops._vllm_plugin import decisions, refusal
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import configure

OURS = "cpu_ops._vllm_plugin.layers.attention.backend.PagedAttentionBackend"


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except ValueError as error:
        return f"refused: {refusal.within(error) or error}"


def choose_backends(layers, selected=None):
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    plain = AttentionSelectorConfig(head_size=64, dtype=torch.bfloat16, kv_cache_dtype="auto", block_size=None)
    choose, backend = current_platform.get_attn_backend_cls, selected and AttentionBackendEnum[selected]
    return {"choices": [outcome(choose, backend, plain._replace(**layer)) for layer in layers]}


def test_an_attention_layer_that_our_back_end_does_not_support_is_refused():
    layers = {
        "R-SWA not supported": {"use_rswa": True},
        "per-head quant scales not supported": {"use_per_head_quant_scales": True},
        "heads of 640 (head_size not supported)": {"head_size": 640},
        "blocks of 8 (block_size not supported)": {"block_size": 8},
        "non-causal": {"use_non_causal": True},
        "sliding window": {"use_mla": True, "has_sliding_window": True},
    }
    *refusals, plain = in_process(choose_backends, [*layers.values(), {}]).choices
    for words, sentence in zip(layers, refusals, strict=True):
        assert sentence.startswith("refused: cpu-ops does not serve")
        assert words in sentence
        assert "CPU_OPS_VLLM=off" in sentence
    assert plain == OURS


@pytest.mark.parametrize("name", ["FLASH_ATTN", "CPU_ATTN"])
def test_a_back_end_that_the_user_names_gets_a_message(name):
    result = in_process(choose_backends, [{}], name)
    assert result.choices == [OURS]
    assert f"Cannot use {name} backend" in result.log


def build_config(model, **options):
    from vllm import EngineArgs

    def ranks():
        config = EngineArgs(str(model), skip_tokenizer_init=True, **options).create_engine_config()
        config.parallel_config.reconfigure_for_independent_dp_rank()  # As each rank's engine does.
        return decisions.of(config)["local_replicas"]

    return {"outcome": outcome(ranks)}


@pytest.fixture
def model(tmp_path):
    configure("qwen3", architectures=["Qwen3ForCausalLM"]).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def with_two_replicas(model):
    return build_config(model, data_parallel_size=2)


def test_each_data_parallel_rank_knows_of_the_others(model):
    assert in_process(with_two_replicas, model).outcome == 2


@pytest.mark.parametrize("name", ["small.Q4_K_M.gguf", "."])
def test_a_gguf_file_with_no_model_is_refused_by_name(name, tmp_path):
    (tmp_path / "small.Q4_K_M.gguf").write_bytes(b"GGUF\x03\x00\x00\x00" + bytes(16))
    outcome = in_process(build_config, tmp_path / name).outcome
    assert outcome.startswith(f"refused: cpu-ops cannot serve {tmp_path}/small.Q4_K_M.gguf: its architecture is None")
