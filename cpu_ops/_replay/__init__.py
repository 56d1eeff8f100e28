"""Records one call of a compiled model, and runs it again without Python. It is the CPU's version of a CUDA graph.

docs/internals/replay.md explains how.
"""

from cpu_ops._replay.pool import BufferPool
from cpu_ops._replay.recorder import NotReplayable, record
from cpu_ops._replay.recording import Recording
from cpu_ops._replay.replayer import Replayer

__all__ = ["BufferPool", "NotReplayable", "Recording", "Replayer", "record"]
