"""`waypost demo`."""


def demo() -> None:
    """Train a small GPT, kill it, damage it and resize it, and check that nothing is lost."""
