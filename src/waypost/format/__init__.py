"""The stored format: records, shard files, values and checksums. `docs/format.md` specifies it."""
