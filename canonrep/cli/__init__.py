"""The `canonrep` command: argument parsing and printing, and nothing else."""

from canonrep.cli.group import main

__all__ = ["main"]
