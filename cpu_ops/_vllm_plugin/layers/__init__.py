"""The layers of a vLLM model that run on our ops. docs/internals/adding-a-layer.md says how to add a kind."""
