"""End-to-end benchmarks. They are not part of the package."""
