"""Spells "no GPUs" in a way that vLLM believes.

It takes an empty CUDA_VISIBLE_DEVICES to mean that Ray will reveal a GPU later, and then calls Triton kernels that have
no driver. "-1" hides every GPU just the same, without that meaning.
Way out: vLLM makes that allowance only on a platform with GPUs.
"""

import os


def apply() -> None:
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "unset").strip():
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
