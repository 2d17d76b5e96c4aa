"""What Waypost takes a node to have."""

from waypost import host


def test_the_cache_that_zfs_would_give_back_counts_as_available(tmp_path):
    (tmp_path / "meminfo").write_text("MemAvailable:   50 kB\n")
    (stats := tmp_path / "spl/kstat/zfs/arcstats").parent.mkdir(parents=True)
    assert host.available_bytes(tmp_path) == 50 << 10
    stats.write_text(
        "name  type data\nc_min     4    1000\nsize      4    901000\ndata_size 4    7\nl2_size   4    5\n"
    )
    assert host.available_bytes(tmp_path) == (50 << 10) + 900_000
