"""Makes vLLM's zentorch kernels usable under our platform. Apply it with whether they should use int8 activations.

They work only if the platform says that it is vLLM's Zen platform. If ours always said so, vLLM would also send other
layers to zentorch. They read their kind of activations from a global setting, whereas we choose it for each layer.
Way out: the kernels check for zentorch themselves, and take their kind of activations from the layer's config.
"""

from cpu_ops._vllm_plugin.patches.mechanism import Patch, returning

PATCH = Patch(
    {
        "vllm.platforms.interface:Platform.is_zen_cpu": returning(True),
        "vllm.envs:VLLM_CPU_INT4_W4A8": lambda stock, int8_activations: int8_activations,
    }
)
