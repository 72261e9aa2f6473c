"""Forwards to `commands`."""

from kgtrain.dglke.commands import partition as main

__all__ = ["main"]
