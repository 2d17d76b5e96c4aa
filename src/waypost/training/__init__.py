"""The training loop's side: the Checkpointer."""
