"""Runs the whole product on ARM and Power, under emulation. `make test-foreign` starts here."""
