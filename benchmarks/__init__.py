"""Waypost beside its peers and beside the bare operation, in one run. `make bench` runs them all."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # For its servers, its proxy and its simulated ranks.
