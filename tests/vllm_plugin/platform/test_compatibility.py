"""The table of what goes with what: its copy in the docs, and settings that it refuses."""

import re
from pathlib import Path

import pytest

from cpu_ops._vllm_plugin.platform.compatibility import TABLE
from tests.vllm_plugin.platform.test_platform_class import build_config
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import configure

WAY_OUT = "; if you have vLLM's own CPU build, CPU_OPS_VLLM=off lets that try"


def test_the_docs_have_the_same_table():
    page = (Path(__file__).parents[3] / "docs/vllm.md").read_text()
    section = page.split("## What goes with what")[1].split("\n## ")[0].replace("`", "").lower()
    _heading, *rows = re.findall(r"^\| (.*) \| (.*) \|$", section, re.MULTILINE)
    documented = {name: features.split(", ") for names, features in rows for name in names.split("; ")}
    assert documented == {row.name.lower(): [x.value.lower() for x in row.rules_out] for row in TABLE}


@pytest.mark.parametrize(
    ("family", "options", "sentence"),
    [
        (
            "mixtral",
            {"enable_lora": True, "fully_sharded_loras": True},
            "--fully-sharded-loras for a model with experts",
        ),
        (
            "mixtral",
            {"enable_lora": True, "enable_expert_parallel": True, "tensor_parallel_size": 2},
            "LoRA with experts that 2 expert-parallel ranks cannot share equally",
        ),
        ("qwen3", {"kv_offloading_size": 1}, "does not serve --kv-offloading-size, since"),
        ("qwen3", {"model_share_config": {}}, "does not serve --model-share-config, which copies"),
        ("qwen3", {"tensor_parallel_size": 2, "enable_batch_sharded_sampling": True}, "batch-sharded sampling;"),
    ],
)
def test_a_setting_is_refused_in_one_sentence_with_the_way_out(family, options, sentence, tmp_path):
    configure(family, architectures=[f"{family.title()}ForCausalLM"]).save_pretrained(tmp_path)
    refusal = in_process(configure_with, tmp_path, options).outcome
    assert sentence in refusal
    assert refusal.endswith(WAY_OUT)


def test_metrics_of_speculation_need_only_the_default_speculation(tmp_path):
    configure("qwen3", architectures=["Qwen3ForCausalLM"]).save_pretrained(tmp_path)
    options = {"per_request_spec_decode_metrics": "summary"}
    assert in_process(configure_with, tmp_path, options).outcome == 1
    assert (
        "since speculation is off"
        in in_process(configure_with, tmp_path, options, env={"CPU_OPS_SPECULATE": "off"}).outcome
    )


def configure_with(folder, options):
    if "model_share_config" in options:
        from vllm.config import ModelShareConfig

        options = {"model_share_config": ModelShareConfig(export=False, peers=["127.0.0.1:1"], token="unused" * 8)}
    return build_config(folder, **options)
