"""End-to-end speed, beside the peers and the machine's limits."""
