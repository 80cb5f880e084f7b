"""The `batchline` command."""

from batchline._cli.app import main

__all__ = ["main"]
