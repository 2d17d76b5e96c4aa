"""Training frameworks, one to a file."""
