"""Fits a small classifier, stores a report every few steps, and reads them all back."""

import math
import random
import statistics
import sys
import time

import canonrep

FEATURES, BATCH, STEPS, EVERY = 64, 256, 60, 10

folder = sys.argv[1] if len(sys.argv) > 1 else "reports"
rng = random.Random(0)
truth = [rng.gauss(0, 1) for _ in range(FEATURES)]
weights = [0.0] * FEATURES


def dot(left, right):
    return sum(a * b for a, b in zip(left, right, strict=True))


def train_step():
    inputs = [[rng.gauss(0, 1) for _ in range(FEATURES)] for _ in range(BATCH)]
    labels = [int(dot(row, truth) > 0) for row in inputs]
    chances = [1 / (1 + math.exp(-dot(row, weights))) for row in inputs]
    errors = [chance - label for chance, label in zip(chances, labels, strict=True)]
    for index, column in enumerate(zip(*inputs, strict=True)):
        weights[index] -= dot(errors, column) / BATCH
    loss = statistics.fmean(-math.log(1 - abs(error)) for error in errors)
    return {"loss": loss, "inputs": inputs, "labels": labels, "weights": weights}


paths, seconds = [], []
for step in range(1, STEPS + 1):
    report = train_step() | {"step": step}
    if step % EVERY == 0:
        start = time.perf_counter()
        paths.append(canonrep.persist(canonrep.encode(report), folder))
        seconds.append(time.perf_counter() - start)

for path in paths:
    data = path.read_bytes()
    report = canonrep.validate(data)
    print(f"step {report['step']}  loss {report['loss']:.3f}  {len(data):,} bytes  {path.name}")
print(f"{len(paths)} reports are in {paths[0].parent.resolve()}")
median = statistics.median(seconds) * 1000
print(f"encode + persist took {median:.1f} ms a report (median, {canonrep.engine()} engine)")
