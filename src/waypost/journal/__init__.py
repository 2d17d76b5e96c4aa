"""A run's history, apart from its checkpoints: starts, steps, metrics, saves and failures."""
