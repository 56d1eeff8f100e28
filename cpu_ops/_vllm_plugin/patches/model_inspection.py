"""Looks at a model's class in this process, where vLLM would start another Python and import itself again."""

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target

PATCH = Patch(
    reason="The first start with each architecture spends about ten seconds in a subprocess, whose only purpose is "
    "that importing the model's module should not initialise CUDA here. There is no CUDA under our platform.",
    way_out="vLLM asks the platform whether it needs the subprocess.",
    targets=[Target("vllm.model_executor.models.registry:_run_in_subprocess", "fn", lambda stock: lambda fn: fn())],
)
