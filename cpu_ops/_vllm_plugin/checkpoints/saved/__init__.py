"""The checkpoints that `cpu-ops quantize` saves. docs/internals/layouts.md has their format.

They keep the names of the original's tensors, and only a model's own code knows how those are merged into layers and
split among ranks. So a quantised tensor goes through vLLM's usual loading as a stand-in, whose elements say where they
came from. Where `--quantization` would then quantise a layer, it gathers the stored blocks instead.
"""
