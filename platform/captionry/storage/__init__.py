"""Paths on any `pyarrow.fs` file system, cache keys, and the maintenance of the store."""
