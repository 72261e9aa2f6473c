"""Forwards to `partition_files`."""

from kgtrain.dglke.partition_files import read_partition_book

__all__ = ["read_partition_book"]
