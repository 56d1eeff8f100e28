"""Reference implementations and sample inputs, shared by the tests and `cpu-ops check`."""
