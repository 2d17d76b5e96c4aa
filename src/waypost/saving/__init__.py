"""From a state to a checkpoint: plan, stage, write, commit."""
