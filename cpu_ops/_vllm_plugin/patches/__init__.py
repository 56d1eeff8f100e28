"""Every change that we make to vLLM, where it has no class to subclass and no hook to register with.

Each module's docstring gives its reason, and its way out: the change to vLLM that would let us delete it.
tests/vllm_plugin/patches/test_needed.py fails once that has come. Importing a patch does not import vLLM.
"""
