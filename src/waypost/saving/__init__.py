"""From a state to a checkpoint: plan, snapshot, destination, commit."""
