"""The public functions, each beside the fake of its op."""
