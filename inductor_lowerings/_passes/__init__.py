"""The graph rewrites, one kind to a file. pipeline.py runs them in order."""
