"""What runs under emulation: each model in an engine of its own, forked from a process that imports vLLM once."""

import importlib.metadata
import pickle
import platform
from pathlib import Path

import cpu_ops
from tests.vllm_plugin import process
from tests.vllm_plugin.engine import generate_each, in_engine
from tests.vllm_plugin.speculation.streams import install_random_pace


def _together_and_alone(llm, prompts, samplings):
    from vllm.platforms import current_platform

    llm.collective_rpc(install_random_pace)  # An emulated step is too slow for a burst by the clock.
    together = generate_each(llm, prompts, samplings)
    alone = [generate_each(llm, [x], [y])["steps"][0] for x, y in zip(prompts, samplings, strict=True)]
    return together | {
        "alone": alone,
        "bursts": llm.collective_rpc(lambda worker: worker.model_runner._pace.lengths)[0],
        "drafts": sum(x.value for x in llm.get_metrics() if x.name == "vllm:spec_decode_num_draft_tokens"),
        "machine": platform.machine(),
        "vllm_architecture": current_platform.get_cpu_architecture().name,
        "isa": cpu_ops.active_isa(),
        "package": cpu_ops.__file__,
        "versions": {name: importlib.metadata.version(name) for name in ("torch", "vllm", "transformers")},
    }


def run(jobs_file):
    """The file lists jobs, each with the path to write its result to."""
    process.become_fork_server()
    for result_file, model, prompts, samplings, options in pickle.loads(Path(jobs_file).read_bytes()):
        result = in_engine(_together_and_alone, model, prompts, samplings, **options)
        Path(result_file).write_bytes(pickle.dumps(vars(result)))
