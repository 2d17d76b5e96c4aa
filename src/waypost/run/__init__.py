"""A run's checkpoints: listing them, attempts, commits and deletion."""
