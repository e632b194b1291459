"""Copies of the package whose native engine is compiled in another way."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def build_copy(home, compiler, *flags):
    """Make `home` a folder in which `import canonrep` finds an engine built with `flags`."""
    package = home / "canonrep"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(
        ROOT / "canonrep", package, ignore=shutil.ignore_patterns("*.so", "__pycache__")
    )
    command = [
        compiler,
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-fno-strict-aliasing",
        "-fno-exceptions",
    ]
    if sys.platform == "darwin":
        command += ["-undefined", "dynamic_lookup"]
    command += [
        *flags,
        "-I",
        sysconfig.get_path("include"),
        "native/module.cpp",
        "-o",
        "_native.so",
    ]
    subprocess.run(command, cwd=package / "codec", check=True)
