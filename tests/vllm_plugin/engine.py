"""Runs a model in vLLM's offline engine, in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.server import LOOPBACK_ONLY

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "initializer_range": 0.1,
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
OPTIONS = {"block_size": 16, "max_num_batched_tokens": 64, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 26}
STEPS = 6


def run_engine(model, folder, prompts=None, env=None, **options):
    """`model` is saved to `folder`, unless it is None."""
    if model is not None:
        model.save_pretrained(folder)
    prompts = prompts or [torch.randint(3, 256, (length,)).tolist() for length in (1, 150, 17)]
    command = [sys.executable, "-m", __name__, folder, json.dumps(prompts), json.dumps(OPTIONS | options)]
    env = os.environ | LOOPBACK_ONLY | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (env or {})
    process = subprocess.run(command, capture_output=True, text=True, env=env, cwd=Path(__file__).parents[2])
    facts = process.stdout.partition("RESULT")[2].partition("\n")[0]
    return SimpleNamespace(
        log=process.stdout + process.stderr, prompts=prompts, **json.loads(facts or '{"steps": null}')
    )


def logprob_errors(model, result):
    assert result.steps, result.log
    errors = []
    for prompt, steps in zip(result.prompts, result.steps, strict=True):
        tokens, logprobs = zip(*steps, strict=True)
        with torch.no_grad():
            expected = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
        errors.append(torch.tensor(logprobs) - expected[range(STEPS), list(tokens)])
    return torch.cat(errors).abs()


def assert_logprobs_match(model, result, tolerance):
    assert logprob_errors(model, result).max() <= tolerance


def _main(folder, prompts, options):
    import vllm
    from torch._inductor.custom_graph_pass import CustomGraphPass

    from tests.inductor.tools import describe

    graphs, key = [], os.urandom(8).hex()

    class Describe(CustomGraphPass):
        def __call__(self, graph):
            graphs.append(describe(graph))

        def uuid(self):
            return key  # Which keeps the graph from coming out of the cache.

    passes = {"inductor_compile_config": {"post_grad_custom_pre_pass": Describe()}}
    llm = vllm.LLM(folder, skip_tokenizer_init=True, compilation_config=passes, **json.loads(options))
    sampling = vllm.SamplingParams(temperature=0, max_tokens=STEPS, logprobs=0, ignore_eos=True, detokenize=False)
    outputs = [x.outputs[0] for x in llm.generate([{"prompt_token_ids": p} for p in json.loads(prompts)], sampling)]
    steps = [[(t, step[t].logprob) for t, step in zip(x.token_ids, x.logprobs, strict=True)] for x in outputs]
    [plain] = llm.apply_model(lambda model: sum(p.numel() for p in model.parameters() if p.dim() == 2))
    print("RESULT", json.dumps({"plain_weights": plain, "steps": steps, "graph": "\n".join(graphs)}))


if __name__ == "__main__":
    _main(*sys.argv[1:])
