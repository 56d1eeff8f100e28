"""What the platform decides from a configuration or from one layer's description, with no engine."""

import pytest
import torch

from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import configure

OURS = "cpu_ops._vllm_plugin.attention.backend.PagedAttentionBackend"
ORDINARY, STOCK = "0.35.0", "0.35.0+cpu"


def pretend_installed(version):
    from cpu_ops._vllm_plugin import activation

    activation.this_host = lambda: activation.Host(version)


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except ValueError as error:
        return f"refused: {error}"


def choose_backends(version, layers, selected=None):
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    pretend_installed(version)
    plain = AttentionSelectorConfig(head_size=64, dtype=torch.bfloat16, kv_cache_dtype="auto", block_size=None)
    choose, backend = current_platform.get_attn_backend_cls, selected and AttentionBackendEnum[selected]
    return {"choices": [outcome(choose, backend, plain._replace(**layer)) for layer in layers]}


@pytest.mark.parametrize("version", [ORDINARY, STOCK])
def test_an_attention_layer_that_no_back_end_supports_is_refused_by_itself(version):
    layers = {
        "R-SWA not supported": {"use_rswa": True},
        "per-head quant scales not supported": {"use_per_head_quant_scales": True},
        "heads of 640 (head_size not supported)": {"head_size": 640},
        "blocks of 8 (block_size not supported)": {"block_size": 8},
    }
    *refusals, neighbour = in_process(choose_backends, version, [*layers.values(), {}]).choices
    for words, refusal in zip(layers, refusals, strict=True):
        assert refusal.startswith("refused: cpu-ops does not serve")
        assert words in refusal
    assert neighbour == OURS


def test_an_attention_layer_that_only_vllm_supports_is_borrowed_by_itself():
    layers = [{"use_non_causal": True}, {"use_mla": True, "has_sliding_window": True}, {}]
    non_causal, latent, neighbour = in_process(choose_backends, STOCK, layers).choices
    assert (non_causal.split(".")[-1], neighbour) == ("CPUAttentionBackend", OURS)
    assert latent.endswith("MLABackend")
    *refusals, neighbour = in_process(choose_backends, ORDINARY, layers).choices
    assert ["install vLLM's own CPU build" in refusal for refusal in refusals] == [True, True]
    assert neighbour == OURS


def test_naming_the_stock_back_end_skips_no_refusal():
    (refusal,) = in_process(choose_backends, STOCK, [{"use_rswa": True}], "CPU_ATTN").choices
    assert "R-SWA not supported" in refusal
    (refusal,) = in_process(choose_backends, STOCK, [{}], "CPU_ATTN", env={"VLLM_BATCH_INVARIANT": "1"}).choices
    assert "cannot obey VLLM_BATCH_INVARIANT=1 with attention that is borrowed" in refusal


def test_a_back_end_that_the_user_names_is_used_or_gets_a_message():
    result = in_process(choose_backends, ORDINARY, [{}], "FLASH_ATTN")
    assert result.choices == [OURS]
    assert "Cannot use FLASH_ATTN backend" in result.log
    assert in_process(choose_backends, STOCK, [{}], "CPU_ATTN").choices[0].endswith("CPUAttentionBackend")


def build_config(model, **options):
    from vllm import EngineArgs

    from cpu_ops._vllm_plugin.platform_class import ranks_on_this_host

    def ranks():
        config = EngineArgs(str(model), skip_tokenizer_init=True, **options).create_engine_config()
        config.parallel_config.reconfigure_for_independent_dp_rank()  # As each rank's engine does.
        return ranks_on_this_host(config)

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
