"""Runs each scenario in a fork of one process, so that a large import is paid for once."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

EXAMPLES = Path(__file__).parents[3] / "examples"


def run_each(*scenarios):
    """Give each a folder of its name. It returns or raises, and its process ends as usual."""
    for scenario in scenarios:
        folder = Path(scenario.__name__)
        folder.mkdir()
        if (child := os.fork()) == 0:
            os.chdir(folder)
            output = os.open("output.txt", os.O_WRONLY | os.O_CREAT)
            os.dup2(output, 1)
            os.dup2(output, 2)
            scenario()
            sys.exit()
        (folder / "status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


def spoil(loss, fault):
    """Return the loss, after something real has gone wrong."""
    if fault == "nan":
        return loss * torch.nan
    if fault == "memory":
        torch.empty(2**60, dtype=torch.uint8)
    if fault == "error":
        raise ValueError("bad sample")
    if fault == "kill":
        time.sleep(1.5)  # Progress records are throttled, and nothing runs after SIGKILL.
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "sigterm":
        os.kill(os.getpid(), signal.SIGTERM)
    return loss
