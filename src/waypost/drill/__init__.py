"""Launching a training job, breaking it, and judging what comes back: `waypost drill` and `waypost demo`."""
