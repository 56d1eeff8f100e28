"""Serves quantised checkpoints: readers for their layouts, and the kernels that vLLM chooses from."""
