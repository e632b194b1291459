"""The package as users get it: built, installed elsewhere, and running the README's example."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from fuzz.builds import ROOT, build_copy

pytestmark = pytest.mark.heavy


def run(*command, cwd, **environment):
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    ignore = shutil.ignore_patterns(".*", "build", "dist", "reports", "*.so", "*.egg-info")
    shutil.copytree(ROOT, folder / "source", ignore=ignore)
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, "source", cwd=folder)
    return next(folder.glob("*.tar.gz"))


@pytest.mark.parametrize(
    ("compiler", "expected"), [({}, "native"), ({"CC": "false", "CXX": "false"}, "portable")]
)
def test_readme_example_runs_from_the_sdist(sdist, tmp_path, monkeypatch, compiler, expected):
    monkeypatch.delenv("CANONREP_ENGINE", raising=False)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target"]
    run(*install, "site", sdist, cwd=tmp_path, **compiler)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    script = example + "print(canonrep.__file__, canonrep.engine())"
    # Without `site`, the checkout's editable install cannot lend its engine.
    path = os.pathsep.join(["site", *(entry for entry in sys.path if "site-packages" in entry)])
    result = run(sys.executable, "-S", "-c", script, cwd=tmp_path, PYTHONPATH=path)
    assert result.stdout.endswith(f"{tmp_path}/site/canonrep/__init__.py {expected}\n")
    assert (tmp_path / "site" / "canonrep" / "py.typed").exists()
    assert list((tmp_path / "reports").glob("*.json"))


@pytest.mark.parametrize("flag", ["-DCANONREP_PLAIN", "-DCANONREP_NO_AVX512"])
def test_engine_for_other_processors_passes_the_same_tests(tmp_path, flag):
    build_copy(tmp_path, "c++", "-O1", flag)
    for name in ("fuzz", "tests/codec"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    where = "from canonrep.codec import _native; print(_native.__file__)"
    assert run(sys.executable, "-c", where, cwd=tmp_path).stdout.startswith(str(tmp_path))
    tests = [f"tests/codec/test_{name}.py" for name in ("values", "check", "rfc8785")]
    chosen = "not portable and not node"
    tests.append("fuzz/test_properties.py::test_a_number_passes_only_in_its_one_spelling")
    run(sys.executable, "-m", "pytest", "-k", chosen, *tests, cwd=tmp_path)
