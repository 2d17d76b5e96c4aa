"""Foreign formats and frameworks, one to a file."""
