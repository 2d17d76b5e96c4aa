"""Live objects to pieces and values, and back."""
