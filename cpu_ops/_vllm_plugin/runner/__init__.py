"""The model runner, with its replayer and its sampler. docs/internals/decode-step.md follows a step through them."""
