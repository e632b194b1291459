"""Seeded reports like those that trainers write. The large ones are about 1.5 MB at scale 1."""

import json
import os
import random
import sys
from pathlib import Path
from typing import Any

_WORDS = (
    "the of and to a in is that for it as with on be this by can you not or are from model data "
    "training loss step learning gradient because function example value should would between "
    "answer question first then each which when result error number using different important"
).split()
_FOREIGN = ["café", "naïve", "über", "—", "it’s", "“so”", "≈", "µs", "数据", "да", "🙂"]
_CODE = ['print("done")', "C:\\data\\run", '{"lr": 0.1}', "\tif x:\n\t\treturn y"]


def tokens(scale: int = 1) -> dict[str, Any]:
    rng = random.Random(1)
    rows = [[rng.randrange(50257) for _ in range(2048)] for _ in range(128 * scale)]
    return {"step": 1200, "input_ids": rows}


def records(scale: int = 1) -> dict[str, Any]:
    rng = random.Random(2)
    rows = [
        {
            "step": index,
            "loss": round(rng.uniform(0.1, 4), 4),
            "lr": 3e-4 * (1 - index / (10_001 * scale)),
            "split": rng.choice(["train", "validation", "test"]),
            "sample": f"shard-{rng.randrange(512):03d}/{rng.getrandbits(32):08x}",
            "tokens": rng.randrange(4096),
            "clipped": rng.random() < 0.1,
            "error": None,
        }
        for index in range(10_000 * scale)
    ]
    return {"run": "baseline", "records": rows}


def floats(scale: int = 1) -> dict[str, Any]:
    rng = random.Random(3)
    return {"activations": [[rng.gauss(0, 1) for _ in range(768)] for _ in range(100 * scale)]}


def text(scale: int = 1) -> dict[str, Any]:
    """Chats with line breaks, quotes and code. A third of the turns have some non-ASCII text."""
    rng = random.Random(4)

    def turn(role: str) -> dict[str, str]:
        foreign = rng.random() < 1 / 3
        parts = []
        for _ in range(rng.randrange(20, 240)):
            draw = rng.random()
            if draw < 0.01:
                parts.append(rng.choice(_CODE))
            elif draw < 0.02:
                parts.append(f'"{rng.choice(_WORDS)}"')
            elif draw < 0.04 and foreign:
                parts.append(rng.choice(_FOREIGN))
            else:
                parts.append(rng.choice(_WORDS))
            parts.append(rng.choices([" ", ", ", ". ", ".\n", ".\n\n"], [86, 6, 5, 2, 1])[0])
        return {"role": role, "content": "".join(parts)}

    chats = [[turn(role) for role in ("user", "assistant") * 3] for _ in range(300 * scale)]
    return {"chats": chats}


def trace() -> Any:
    """A real profiler trace, or None where the shared samples are not at hand."""
    if not os.environ.get("CANONREP_SHARED"):
        print("skipping the trace: CANONREP_SHARED is not set", file=sys.stderr)
        return None
    path = Path(os.environ["CANONREP_SHARED"], "samples", "profiler_trace.json")
    return json.loads(path.read_bytes())


def small() -> dict[str, Any]:
    """One step's report, of about 1 KB."""
    rng = random.Random(5)
    return {
        "run": "llama-sft-0412",
        "step": 1200,
        "epoch": 0.37,
        "loss": rng.uniform(0.1, 4),
        "lr": 2.7e-05,
        "skipped": False,
        "checkpoint": None,
        "metrics": {
            f"{split}/{name}": rng.random()
            for split in ("train", "eval")
            for name in ("loss", "accuracy", "perplexity", "entropy")
        },
        "grad_norms": [rng.uniform(0, 2) for _ in range(12)],
        "lengths": [rng.randrange(4096) for _ in range(32)],
        "memory": {"allocated": 61_203_283_968, "reserved": 70_866_960_384, "retries": 0},
        "config": {"model": "llama-8b", "optimizer": "adamw", "betas": [0.9, 0.95], "bf16": True},
        "note": "resumed after node failure; data order restored from the checkpoint",
    }


def distinct_keys() -> dict[str, Any]:
    """A score for each of 100,000 samples, in the order in which they were met."""
    rng = random.Random(6)
    return {f"{rng.getrandbits(40):010x}": rng.randrange(100) for _ in range(100_000)}


def japanese() -> dict[str, Any]:
    rng = random.Random(7)
    words = (
        "学習 モデル の は を が 損失 です ました データ 、 。 勾配 について する GPU 42".split()
    )
    turns = ["".join(rng.choices(words, k=rng.randrange(20, 240))) + "\n" for _ in range(1000)]
    return {"turns": turns}


def large() -> dict[str, Any]:
    """The five large workloads, by name."""
    found = {build.__name__: build() for build in (tokens, records, floats, text, trace)}
    return {name: value for name, value in found.items() if value is not None}
