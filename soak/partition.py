"""A long partition between two hosts that are made of namespaces. It needs root."""

import tempfile
from pathlib import Path

import pytest
from hosts import hosts
from recovery.test_hosts import check_a_partition

PARTITION_S = 90  # Longer than c10d waits for its store.


def run() -> str:
    try:
        with tempfile.TemporaryDirectory() as folder, hosts(Path(folder), "a", "b") as two:
            check_a_partition(two, Path(folder), at_least_s=PARTITION_S)
    except pytest.skip.Exception as skipped:
        return f"skipped: it {skipped}"
    return f"two nodes that were apart for {PARTITION_S} s went on, and ended bit-equal"
