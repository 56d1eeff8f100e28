"""A model that can take images is drafted for, whether or not a request has one."""

import pytest
import torch
from PIL import Image

from tests.cases import slow_among
from tests.vllm_plugin.engine import generate_each, in_engine
from tests.vllm_plugin.layers.test_encoders import REAL, gemma4, qwen2_vl, save_model_for_images


def answers_and_accepted_shares(llm, prompts):
    steps, shares, before = [], [], torch.zeros(2)
    for prompt in prompts:
        steps += generate_each(llm, [prompt] * 12, [{"temperature": 1, "seed": i} for i in range(12)])["steps"]
        counts = {x.name: x.value for x in llm.get_metrics() if hasattr(x, "value")}
        now = torch.tensor([counts.get(f"vllm:spec_decode_num_{x}_tokens", 0) for x in ("accepted", "draft")])
        shares.append(float(torch.div(*now - before)))
        before = now
    return {"steps": steps, "shares": shares}


@pytest.mark.parametrize("make", slow_among([qwen2_vl, gemma4], gemma4))
def test_the_4_bit_copy(make, tmp_path, monkeypatch):
    placeholder = save_model_for_images(make, tmp_path)[2]
    image = Image.fromarray(torch.randint(256, (84, 112, 3), dtype=torch.uint8).numpy())
    prompts = ["w1 w2 w3 w9", {"prompt": f"w4 {placeholder} w7 w8", "multi_modal_data": {"image": image}}]
    options = REAL | {"limit_mm_per_prompt": {"image": 1, "video": 0}, "disable_log_stats": False}
    results = []
    for mode in ("off", "self"):
        monkeypatch.setenv("CPU_OPS_SPECULATE", mode)
        results.append(in_engine(answers_and_accepted_shares, tmp_path, prompts, **options))
    assert results[0].steps == results[1].steps
    assert min(results[1].shares) > 0.3
    assert "Draft steps are replayed" in results[1].log
