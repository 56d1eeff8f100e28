"""Puts the linear layers, LM heads and MoE layers of a vLLM model on our kernels."""
