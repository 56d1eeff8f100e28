"""Building for other CPUs, and running there under emulation."""
