"""The attention back end: what it supports, its layers, and the metadata that each step gives them."""
