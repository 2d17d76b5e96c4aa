"""Training data that resumes exactly, on any world size."""

from waypost.data.batches import Batches
from waypost.data.tokens import TokenFiles

__all__ = ["Batches", "TokenFiles"]
