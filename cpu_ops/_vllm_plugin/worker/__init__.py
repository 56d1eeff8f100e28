"""The worker: its process, its threads and memory, and what it exchanges with other ranks and servers."""
