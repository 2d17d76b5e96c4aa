"""Waypost beside its peers and beside the bare operation, in one run. `make bench` runs them all."""
