"""Runs the command line, in this process or as a real one."""

import json
import subprocess
import sys

from click.testing import CliRunner

from canonrep.cli import main

COMMAND = [sys.executable, "-m", "canonrep"]


def run(*args, input=None):
    """Return click's Result. An error that would reach the user as a traceback is raised."""
    arguments = [str(argument) for argument in args]
    return CliRunner().invoke(
        main, arguments, input=input, catch_exceptions=False, prog_name="canonrep"
    )


def run_process(*args, **options):
    return subprocess.run([*COMMAND, *map(str, args)], capture_output=True, timeout=120, **options)


def json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]
