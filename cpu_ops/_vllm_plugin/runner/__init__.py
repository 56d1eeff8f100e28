"""Our subclasses of vLLM's model runner and sampler."""
