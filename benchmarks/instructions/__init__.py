"""Counts the instructions that the ARM and Power kernels execute, under qemu. See docs/instruction-counts.md."""
