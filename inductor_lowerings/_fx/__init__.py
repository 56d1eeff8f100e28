"""Tools for reading and rewriting FX graphs, which the passes and the lowerings share."""
