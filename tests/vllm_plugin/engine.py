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


def in_engine(job, folder, *arguments, env=None, launcher=(), **options):
    """Calls `job(llm, *arguments)`, which returns a dict. The result has its entries, the `graph` and the `log`."""
    return in_process(_with_engine, job, str(folder), arguments, OPTIONS | options, env=env, launcher=launcher)


def generate(llm, prompts, **request):
    """Greedy tokens with their logprobs. A prompt is a list of tokens, or anything that vLLM takes."""
    import vllm

    sampling = vllm.SamplingParams(temperature=0, max_tokens=STEPS, logprobs=0, ignore_eos=True, detokenize=False)
    outputs = llm.generate(
        [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts], sampling, **request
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


def run_engine(model, folder, prompts=None, **options):
    """`model` is saved to `folder`, unless it is None."""
    if model is not None:
        model.save_pretrained(folder)
    return in_engine(generate_and_count, folder, prompts or some_prompts(), **options)


def logprob_errors(model, result):
    errors = []
    for prompt, steps in zip(result.prompts, result.steps, strict=True):
        tokens, logprobs = zip(*steps, strict=True)
        with torch.no_grad():
            expected = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
        errors.append(torch.tensor(logprobs) - expected[range(STEPS), list(tokens)])
    return torch.cat(errors).abs()


def assert_logprobs_match(model, result, tolerance):
    assert logprob_errors(model, result).max() <= tolerance


def _with_engine(job, folder, arguments, options):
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
        options["compilation_config"] = {"inductor_compile_config": {"post_grad_custom_pre_pass": Describe()}}
    return job(vllm.LLM(folder, **options), *arguments) | {"graph": "\n".join(graphs)}
