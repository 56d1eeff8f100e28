"""Kernels beside the measured limits of this machine, and beside their peers."""
