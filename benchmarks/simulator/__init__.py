"""Predicts a decode step on more cores than this machine has. docs/internals/many-cores.md describes the model."""
