"""Makes vLLM build our runner, our sampler and our watermark sampler. Apply it with those three classes.

Its worker and its runner name their own classes, in the middle of long methods.
Way out: the platform names the runner's class, and the runner its sampler's.
"""

from cpu_ops._vllm_plugin.patches.mechanism import Patch

_MODULE = "vllm.v1.worker.cpu.standalone_model_runner"

PATCH = Patch(
    {
        f"{_MODULE}:StandaloneCPUModelRunner": lambda stock, runner, sampler, watermark_sampler: runner,
        f"{_MODULE}:CPUSampler": lambda stock, runner, sampler, watermark_sampler: sampler,
        f"{_MODULE}:CPUWatermarkSampler": lambda stock, runner, sampler, watermark_sampler: watermark_sampler,
    }
)
