"""Packed weights: their formats, their stored forms, and `prepack`."""
