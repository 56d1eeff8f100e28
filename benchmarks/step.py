"""Times the fixed cost of a decode step, for clients that stream from `vllm serve`. The settings take turns.

python -m benchmarks.step                                  # 32 layers with next to no weights.
python -m benchmarks.step --experts 128                    # The same as an MoE, in which a token has 8 experts.
python -m benchmarks.step --model HuggingFaceTB/SmolLM2-360M-Instruct

The last row is an engine with no front end, whose kernels torch's profiler times.
"""

import argparse
import contextlib
import functools
import tempfile
from pathlib import Path

from benchmarks import engine
from benchmarks.scoreboard import vllm_server
from cpu_ops._cli.timing import server
from cpu_ops._cli.timing.report import markdown_table
from cpu_ops._cli.timing.rounds import Contestant, Figures, settle, take_turns

_PROMPT = 8

# The flags and the environment of each. Naming a scheduler, even vLLM's own, rules out bursts.
_SETTINGS: dict[str, tuple[list[str], dict[str, str]]] = {
    "By default": ([], {}),
    "Without bursts": (["--scheduler-cls", "vllm.v1.core.sched.scheduler.Scheduler"], {}),
    "Without replay": ([], {"CPU_OPS_REPLAY": "off"}),
}


def _save_weightless_model(folder: str, experts: int | None) -> str:
    """Its tokenizer is a real one, so that the front end and the sampler have their usual work."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 32}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 4096}
    sizes |= {"num_local_experts": experts, "num_experts_per_tok": 8, "intermediate_size": 16} if experts else {}
    config = transformers.AutoConfig.for_model("mixtral" if experts else "llama", **sizes)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return folder


def _stream(client: vllm_server.Engine, requests: int, steps: int) -> Figures:
    """From the last of the first tokens to the last token of all."""
    settle()
    answers = client.arrivals([list(range(100, 100 + _PROMPT))] * requests, 1 + steps)
    return {engine.WHOLE: 1e3 * (max(x[-1] for x in answers) - max(x[0] for x in answers)) / steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--model")
    models.add_argument("--experts", type=int)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--steps", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model, clients = arguments.model or _save_weightless_model(folder, arguments.experts), {}
        for name, (flags, env) in _SETTINGS.items():
            log = Path(folder, f"{name}.log")
            serving = server.serve(model, vllm_server.FLAGS + flags, log, env=server.NO_SPECULATION | env)
            clients[name] = vllm_server.Engine(stack.enter_context(serving))
        timer = engine.StepTimer(model)
        for requests in arguments.requests:
            turns: dict[str, Contestant] = {
                name: functools.partial(_stream, client, requests, arguments.steps) for name, client in clients.items()
            }
            turns["The engine alone"] = functools.partial(timer.measure, requests, arguments.steps, _PROMPT)
            take_turns(turns, 1)
            print(markdown_table(f"Requests: {requests}", take_turns(turns, arguments.rounds)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
