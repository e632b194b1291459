"""JSONPath text for a place in a document, such as `$.metrics["train/loss"][3]`."""

from collections.abc import Iterable

Step = str | int


def format_path(steps: Iterable[Step]) -> str:
    """Spell a path in printable ASCII, so that no key can upset a terminal or a log."""
    import json

    parts = ["$"]
    for step in steps:
        if isinstance(step, int):
            parts.append(f"[{step}]")
        elif step.isascii() and step.isidentifier():
            parts.append(f".{step}")
        else:
            parts.append(f"[{json.dumps(step)}]")
    return "".join(parts)


def shorten(text: str, width: int = 200) -> str:
    """Cut the middle out of text that is too long for a message."""
    if len(text) <= width:
        return text
    half = (width - 3) // 2
    return f"{text[:half]}...{text[-half:]}"
