"""Makes a failed run of eight ranks, to try triage on. It needs nothing but canonrep.

python examples/failed_run.py
canonrep triage reports

Rank 0 averages the others' losses at every step. Rank 5 meets a bad sample and then runs out of
memory, and the others fail because it is gone.
"""

import contextlib
import math
import multiprocessing
import os
import sys

import canonrep

RANKS = 8


def all_reduce(value, rank, peers):
    try:
        if rank > 0:
            peers[0].send(value)
            return peers[0].recv()
        mean = (value + sum(peer.recv() for peer in peers)) / RANKS
        for peer in peers:
            peer.send(mean)
        return mean
    except (EOFError, ConnectionError):
        raise ConnectionError("Connection closed by peer") from None


def attention(tokens):
    return bytearray(4 * tokens * tokens)


def train_step(step, rank):
    tokens = 2**30 if (rank, step) == (5, 1240) else 64
    attention(tokens)
    return math.nan if (rank, step) == (5, 1200) else 40 / step


def train(rank, peers):
    config = {"lr": 3e-4, "steps": 2000}
    with canonrep.Reporter("reports", config=config, rank=rank, world_size=RANKS) as reporter:
        for step in range(1, config["steps"] + 1):
            reporter.progress(step)
            with reporter.phase("forward"):
                loss = train_step(step, rank)
            with reporter.phase("all_reduce"):
                all_reduce(loss, rank, peers)
            if step % 100 == 0:
                reporter.report("metrics", {"loss": loss}, step=step)
            if step % 500 == 0 and rank == 0:
                reporter.report("checkpoint", {"path": f"ckpt/step-{step}.pt"}, step=step)
            if step == 1200 and rank == 5:
                reporter.estimate("peak_memory_gb", 52.0, 78.4, threshold_pct=20, step=step)


def quietly(rank, peers):
    with contextlib.suppress(MemoryError, ConnectionError):  # Spare the reader eight tracebacks.
        train(rank, peers)


if __name__ == "__main__":
    os.environ["CANONREP_RUN"] = f"demo-{os.urandom(3).hex()}"
    context = multiprocessing.get_context("spawn")
    hub, spokes = zip(*(context.Pipe() for _ in range(RANKS - 1)), strict=True)
    ends = [hub, *([spoke] for spoke in spokes)]
    ranks = [context.Process(target=quietly, args=pair) for pair in enumerate(ends)]
    for process in ranks:
        process.start()
    for end in hub + spokes:
        end.close()
    for process in ranks:
        process.join()
    print("The run failed. To see why: canonrep triage reports", file=sys.stderr)
