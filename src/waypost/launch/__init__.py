"""`waypost run`: a launcher for each node, and under it a supervisor, a sidecar and a trainer for each rank."""
