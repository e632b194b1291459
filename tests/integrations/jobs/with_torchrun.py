"""Trains on two ranks. At step 5, rank 1 meets the fault that the argument names."""

import sys

import torch
import torch.distributed as dist

from canonrep import Reporter
from tests.integrations.jobs.scenarios import spoil

with Reporter("reports", config={"lr": 0.01}, signals=True) as reporter:
    dist.init_process_group("gloo")
    weights = torch.ones(4, requires_grad=True)
    for step in range(1, 9):
        reporter.progress(step)
        with reporter.phase("forward"):
            loss = (torch.randn(8, 4) @ weights).square().mean()
            loss = spoil(loss, sys.argv[1] if (dist.get_rank(), step) == (1, 5) else None)
        with reporter.phase("backward"):
            (gradient,) = torch.autograd.grad(loss, weights)
            dist.all_reduce(gradient)
        weights.data -= 0.01 * gradient
        reporter.report("metrics", {"loss": loss}, step=step)
    dist.barrier()
    dist.destroy_process_group()
