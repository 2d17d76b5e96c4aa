"""The functions behind the `waypost` command. None needs a process group.

Each takes a run, a checkpoint's folder, `RUN@STEP` or a `Checkpoint`. Only `export`, `import_checkpoint`,
`average` and `diff(values=True)` import torch.
"""

from waypost.tools.averaging import average
from waypost.tools.comparing import diff
from waypost.tools.copying import copy
from waypost.tools.exporting import export
from waypost.tools.importing import import_checkpoint
from waypost.tools.integrity import seal
from waypost.tools.listing import list_checkpoints
from waypost.tools.pruning import pin, prune, unpin
from waypost.tools.reporting import report
from waypost.tools.showing import show
from waypost.tools.shrinking import shrink
from waypost.tools.statuses import status
from waypost.tools.sweeps import find_runs, sweep
from waypost.tools.verifying import verify

__all__ = [
    "average",
    "copy",
    "diff",
    "export",
    "find_runs",
    "import_checkpoint",
    "list_checkpoints",
    "pin",
    "prune",
    "report",
    "seal",
    "show",
    "shrink",
    "status",
    "sweep",
    "unpin",
    "verify",
]
