"""Saving and loading: plan, stage, write, read."""
