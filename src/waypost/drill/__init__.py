"""A small training job, and the means to launch it and break it."""
