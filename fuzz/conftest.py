import os

from hypothesis import settings

# `make fuzz` asks for many examples and a fresh seed. Otherwise the run is short and repeatable.
EXAMPLES = os.environ.get("CANONREP_FUZZ_EXAMPLES")
settings.register_profile(
    "fuzz",
    settings.get_profile("seeded"),
    max_examples=int(EXAMPLES or 400),
    derandomize=not EXAMPLES,
)
