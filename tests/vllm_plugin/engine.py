"""Runs a model in vLLM's offline engine, in a process of its own."""

import os

import torch

from tests.vllm_plugin.process import in_process

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "initializer_range": 0.1,
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
OPTIONS = {
    "block_size": 16,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 26,
    "skip_tokenizer_init": True,
}
STEPS = 6
# One for each of `crowd_of_prompts`. A temperature of 1 leaves the logprobs as they are.
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1, "seed": 1, "top_k": 5},
    {"temperature": 1, "seed": 2, "top_p": 0.3},
    {"temperature": 1, "seed": 3, "top_k": 40, "top_p": 0.5},
]


def in_engine(job, folder, *arguments, env=None, afresh=False, launcher=(), **options):
    """Calls `job(llm, *arguments)`, which returns a dict. The result has its entries, the `graph` and the `log`."""
    how = {"env": env, "afresh": afresh, "launcher": launcher}
    return in_process(with_engine, job, str(folder), arguments, OPTIONS | options, **how)


def generate(llm, prompts, **request):
    """Greedy tokens with their logprobs. A prompt is a list of tokens, or anything that vLLM takes."""
    return generate_each(llm, prompts, [{"temperature": 0}] * len(prompts), **request)


def generate_each(llm, prompts, samplings, **request):
    """As `generate`, with arguments of `SamplingParams` for each prompt."""
    import vllm

    common = {"max_tokens": STEPS, "logprobs": 0, "ignore_eos": True, "detokenize": False}
    outputs = llm.generate(
        [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts],
        [vllm.SamplingParams(**common, **sampling) for sampling in samplings],
        **request,
    )
    firsts = [output.outputs[0] for output in outputs]
    return {
        "prompts": [output.prompt_token_ids for output in outputs],
        "steps": [[(t, step[t].logprob) for t, step in zip(x.token_ids, x.logprobs, strict=True)] for x in firsts],
    }


def _plain_weights(model):
    return sum(parameter.numel() for parameter in model.parameters() if parameter.dim() >= 2)


def generate_and_count(llm, prompts):
    return generate(llm, prompts) | {"plain_weights": sum(llm.apply_model(_plain_weights))}


def some_prompts():
    return [torch.randint(3, 256, (length,)).tolist() for length in (1, 150, 17)]


def crowd_of_prompts():
    """Together they fill a batch, and the long one is cut into chunks at other places than when it is alone."""
    return [torch.randint(3, 256, (length,)).tolist() for length in (17, 90, 1, 35)]


def run_engine(model, folder, prompts=None, **options):
    """`model` is saved to `folder`, unless it is None."""
    if model is not None:
        model.save_pretrained(folder)
    return in_engine(generate_and_count, folder, prompts or some_prompts(), **options)


def expected_logprobs(model, prompt, steps):
    """The model's logprobs for the whole vocabulary, at each step."""
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *(token for token, _ in steps)]])).logits
    return logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)


def logprob_errors(model, result):
    errors = []
    for prompt, steps in zip(result.prompts, result.steps, strict=True):
        tokens, logprobs = zip(*steps, strict=True)
        errors.append(torch.tensor(logprobs) - expected_logprobs(model, prompt, steps)[range(STEPS), list(tokens)])
    return torch.cat(errors).abs()


def assert_logprobs_match(model, result, tolerance):
    assert (error := logprob_errors(model, result).max()) <= tolerance, error


def assert_sampling_is_obeyed(model, result, samplings, tolerance):
    """Each token is one that top-k and top-p keep, if logprobs may be off by `tolerance`. Not all are the likeliest."""
    for prompt, steps, sampling in zip(result.prompts, result.steps, samplings, strict=True):
        expected = expected_logprobs(model, prompt, steps)
        chosen = expected.gather(1, torch.tensor([[token] for token, _ in steps]))
        is_likelier = expected > chosen + 2 * tolerance
        is_greedy = sampling["temperature"] == 0
        top_k = 1 if is_greedy else sampling.get("top_k", expected.shape[1])
        assert is_likelier.sum(1).max() < top_k
        # Top-p applies to what top-k has kept.
        likelier_share = (expected.exp() * is_likelier).sum(1) / expected.exp().topk(top_k).values.sum(1)
        assert likelier_share.max() < sampling.get("top_p", 1) + tolerance
        assert is_greedy or (chosen[:, 0] < expected.amax(1)).any()


def with_engine(job, folder, arguments, options):
    import vllm
    from torch._inductor.custom_graph_pass import CustomGraphPass

    from tests.inductor_lowerings.tools import describe

    graphs, key = [], os.urandom(8).hex()

    class Describe(CustomGraphPass):
        def __call__(self, graph):
            graphs.append(describe(graph))

        def uuid(self):
            return key  # A new key keeps the graph from coming out of a cache, undescribed.

    if options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1) == 1:
        options.setdefault("compilation_config", {"inductor_compile_config": {"post_grad_custom_pre_pass": Describe()}})
    return job(vllm.LLM(folder, **options), *arguments) | {"graph": "\n".join(graphs)}
