"""Tries every text-generation and pooling architecture in vLLM's registry that Transformers has a class for.

It fails if one is neither right nor refused at start-up with its reason. A run of them all also fails if under 90% are
served, or if under 95% of those are compiled and replayed.
"""

import argparse
import collections
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.sweep import small_models, trial
from tests.vllm_plugin.process import in_process

_POOLING_TABLES = ("EMBEDDING", "LATE_INTERACTION", "REWARD", "TOKEN_CLASSIFICATION", "SEQUENCE_CLASSIFICATION")


def architectures():
    """Returns the runner of each."""
    from vllm.model_executor.models import registry

    runners = {name: "pooling" for table in _POOLING_TABLES for name in getattr(registry, f"_{table}_MODELS")}
    runners |= dict.fromkeys(registry._TEXT_GENERATION_MODELS, "generate")
    for name, (_, backend) in registry._TRANSFORMERS_SUPPORTED_MODELS.items():
        if "MultiModal" not in backend:
            runners[name] = "generate" if "CausalLM" in backend else "pooling"
    return {name: runner for name, runner in sorted(runners.items()) if small_models.transformers_class(name)}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", help="try only these")
    parser.add_argument("--eager", action="store_true", help="compile none, which takes a third of the time")
    parser.add_argument("--jobs", type=int, default=2, help="how many to try at a time")
    parser.add_argument("--logs", type=Path, default=Path("build/sweep"), help="the folder for each one's log")
    arguments = parser.parse_args()
    runners = architectures()
    if unknown := set(arguments.names) - set(runners):
        parser.error(f"not in both vLLM's registry and Transformers: {', '.join(sorted(unknown))}")
    arguments.logs.mkdir(parents=True, exist_ok=True)
    os.environ |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}

    def attempt(name):
        result = vars(in_process(trial.run, name, runners[name], arguments.eager))
        (arguments.logs / f"{name}.log").write_text(result["log"])
        outcome, detail = result.get("outcome", trial.CRASHES), result.get("detail", "the process ended")
        is_fast, how = trial.how_it_ran(result["log"], runners[name])
        print(f"{name}: {outcome}{f', {how}' if outcome == trial.SERVED else ''} ({detail[:200]})", flush=True)
        return outcome, outcome == trial.SERVED and is_fast

    with ThreadPoolExecutor(arguments.jobs) as pool:
        outcomes, fast = zip(*pool.map(attempt, arguments.names or runners), strict=True)
    counts = collections.Counter(outcomes)
    served, built = counts[trial.SERVED], len(outcomes) - counts[trial.NOT_BUILT]
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    print(f"{sum(fast)} of the {served} that are served are compiled, and replayed if they decode")
    falls_short = not arguments.names and (served < 0.9 * built or (not arguments.eager and sum(fast) < 0.95 * served))
    sys.exit(falls_short or any(counts[fault] for fault in (trial.CRASHES, trial.FAILS, trial.WRONG)))


if __name__ == "__main__":
    main()
