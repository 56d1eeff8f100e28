"""Makes vLLM's zentorch kernels usable under our platform. Apply it with whether they should use int8 activations."""

from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target

PATCH = Patch(
    reason="These kernels work only if the platform says that it is vLLM's Zen platform. If ours always said so, vLLM "
    "would also send attention and other layers to zentorch. They read their kind of activations from a global "
    "setting, whereas we choose it for each layer.",
    way_out="The kernels check for zentorch themselves, and take their kind of activations from the layer's config.",
    targets=[
        Target("vllm.platforms:current_platform.is_zen_cpu", "", lambda stock, int8_activations: lambda: True),
        Target("vllm.envs:VLLM_CPU_INT4_W4A8", None, lambda stock, int8_activations: int8_activations),
    ],
)
