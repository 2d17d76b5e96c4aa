"""The local tier: frequent checkpoints on each node's own RAM disk or NVMe."""
