"""Times decode with an MTP head whose guesses are scripted, on random weights of real shapes in cpu_int4.

The head's passes run in full, and the speculator decides as usual. Only the guess is replaced: by the token that will
come, with a chance of 75%. Its confidence says nothing, which a real head's would.
"""

import argparse
import functools
import os
import random
import statistics
import tempfile
import time
from typing import Any

import transformers

from benchmarks.scoreboard.random_models import QWEN35
from cpu_ops._cli.timing.server import LOOPBACK_ONLY

ACCEPTANCE, PROMPT, TOKENS = 0.75, 32, 96

MODELS: dict[str, dict[str, Any]] = {
    "Qwen3.5-4B": QWEN35
    | {"num_hidden_layers": 32, "hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": True}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "linear_num_value_heads": 32}
    | {"architectures": ["Qwen3_5ForCausalLM"]},
    # A fifth of its layers and of its vocabulary. The head stays a whole layer, so it costs more here.
    "Qwen3.5-35B-A3B": QWEN35
    | {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 8, "vocab_size": 49664, "hidden_size": 2048}
    | {"num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32}
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512, "architectures": ["Qwen3_5MoeForCausalLM"]},
}


class _Script:
    """Stands in for the drafter's chooser of one request, whose tokens will be `sequence`."""

    def __init__(self, chooser_for: Any, sequence: list[int], rows: tuple[int, ...]) -> None:
        self._chooser, self._sequence = chooser_for(rows), sequence

    def draw(self, logits: Any, positions: list[int]) -> list[int]:
        self._chooser.draw(logits, positions)
        return [self._sequence[position + 1] ^ (random.random() >= ACCEPTANCE) for position in positions]

    def confidences(self, *arguments: Any) -> list[float]:
        return [ACCEPTANCE for _ in self._chooser.confidences(*arguments)]


def _decode(llm: Any, prompt: list[int]) -> tuple[list[int], float]:
    """Returns the whole sequence, and the tokens a second after the first."""
    from vllm import SamplingParams

    engine, sampling = llm.llm_engine, SamplingParams(max_tokens=TOKENS, seed=0, ignore_eos=True, detokenize=False)
    engine.add_request(str(time.time()), {"prompt_token_ids": prompt}, sampling)
    outputs, start = engine.step(), time.perf_counter()
    while engine.has_unfinished_requests():
        outputs = engine.step() or outputs
    return [*prompt, *outputs[0].outputs[0].token_ids], (TOKENS - 1) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ.update(LOOPBACK_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    import vllm

    from cpu_ops._vllm_plugin.speculation import heads

    heads.has_one = lambda config: True  # There is no checkpoint to look in.
    options: Any = {"enable_prefix_caching": False, "kv_cache_memory_bytes": 1 << 29, "max_model_len": 1024}
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(**MODELS[arguments.model], mtp_num_hidden_layers=1).save_pretrained(folder)
        options |= {"load_format": "dummy", "quantization": "cpu_int4", "dtype": "bfloat16", "max_num_seqs": 4}
        llm = vllm.LLM(folder, skip_tokenizer_init=True, **options)
    [runner] = llm.collective_rpc(lambda worker: worker.model_runner)
    speculator, chooser_for, rounds = runner.speculator, runner.speculator.model._chooser_for, []
    for _ in range(1 + arguments.rounds):  # The first makes the recordings.
        prompt, runner.speculator = random.sample(range(1000, 40000), PROMPT), None
        sequence, plain = _decode(llm, prompt)
        runner.speculator = speculator
        speculator.model._chooser_for = functools.lru_cache(functools.partial(_Script, chooser_for, sequence))
        again, drafted = _decode(llm, prompt)
        if again != sequence:
            raise RuntimeError("drafting has changed the answer")
        rounds.append((plain, drafted / plain))
    speeds, gains = zip(*rounds[1:], strict=True)
    print(f"{arguments.model}: {statistics.median(speeds):.1f} tokens a second without drafts, and with them", end=" ")
    print(f"{statistics.geometric_mean(gains):.2f} times that ({min(gains):.2f} to {max(gains):.2f})")


if __name__ == "__main__":
    main()
