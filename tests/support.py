"""Looks at a folder from outside, with nothing of canonrep's."""

from pathlib import Path


def reports_in(folder):
    return {path.stem: path.read_bytes() for path in Path(folder).glob("*.json")}


def state_of(folder):
    """Return all that a write, a removal or a new file below `folder` would change."""
    return {
        path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [Path(folder), *Path(folder).rglob("*")]
    }
