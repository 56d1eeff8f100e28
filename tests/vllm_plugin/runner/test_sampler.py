"""Our sampler against vLLM's own, which here runs uncompiled, and sorts in place of the op that it lacks."""

import pytest
import torch

from tests.vllm_plugin.process import in_process

VOCABULARY = 300
OPTIONS = [{}, {"min_p": 0.1}, {"top_k": 7}, {"top_p": 0.6}, {"min_p": 0.02, "top_k": 40, "top_p": 0.9}]


def sample_with_both(watermark):
    from vllm import SamplingParams
    from vllm.config import VllmConfig
    from vllm.config.watermarking import WatermarkConfig
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.watermarking import create_watermarker
    from vllm.v1.worker.cpu.sampler import CPUSampler, CPUWatermarkSampler
    from vllm.v1.worker.cpu.states import CPURequestState

    from cpu_ops._vllm_plugin.runner import sampler

    torch.manual_seed(0)
    torch.compiler.set_stance("force_eager")
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
    count = len(OPTIONS)
    sizes = {"max_num_reqs": count, "vocab_size": VOCABULARY, "device": torch.device("cpu")}
    settings = sizes | {"vllm_config": VllmConfig()}
    requests = CPURequestState(max_model_len=16, max_num_batched_tokens=16, **sizes)
    classes = (CPUWatermarkSampler, sampler.WatermarkSampler) if watermark else (CPUSampler, sampler.Sampler)
    watermarker = [create_watermarker(WatermarkConfig(key=1))] if watermark else []
    logits, rows, results = 3 * torch.randn(count, VOCABULARY), torch.arange(count), []
    for each in (cls(*watermarker, req_states=requests, **settings) for cls in classes):
        for row, options in enumerate(OPTIONS):
            each.add_request(row, SamplingParams(temperature=0.8, seed=row, **options))
        with torch.profiler.profile() as profile:
            tokens, kept = each.sample(logits.clone(), rows, rows, rows.numpy(), rows, rows, 0 * rows, rows.numpy())
        results.append((tokens, kept, {event.name for event in profile.events()}))
    return {"results": results}


@pytest.mark.parametrize("watermark", [False, True])
def test_it_keeps_and_draws_the_same_tokens_without_sorting(watermark):
    (tokens, kept, stock_ops), (our_tokens, our_kept, our_ops) = in_process(sample_with_both, watermark).results
    assert torch.equal(our_tokens, tokens)
    assert torch.equal(our_kept, kept)
    assert (kept.isfinite().sum(1) < VOCABULARY).tolist() == [False, True, True, True, True]
    assert "aten::sort" in stock_ops - our_ops
    assert "cpu_ops::_top_k_top_p" in our_ops
