"""End-to-end benchmarks. They are not installed, and use the timing harness in cpu_ops/_cli/timing."""
