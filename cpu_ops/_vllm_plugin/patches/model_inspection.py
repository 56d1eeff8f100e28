"""Looks at a model's class in this process, where vLLM would start another Python and import itself again.

That takes about ten seconds of the first start with each architecture. Its only purpose is that importing the model's
module should not initialise CUDA here, and there is no CUDA under our platform.
Way out: vLLM asks the platform whether it needs the subprocess.
"""

from cpu_ops._vllm_plugin.patches.mechanism import Patch, with_value

PATCH = Patch({"vllm.model_executor.models.registry:_run_in_subprocess": with_value(lambda fn: fn())})
