"""From a checkpoint to a state: one load over one reader, whatever the source."""
