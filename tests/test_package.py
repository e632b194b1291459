import pytest

import canonrep
from tests.codec.support import run_python

WITHOUT_NATIVE = "import sys; sys.modules['canonrep.codec._native'] = None\n"


def test_every_public_name_exists():
    assert all(getattr(canonrep, name) for name in canonrep.__all__)
    assert set(canonrep.__all__) <= set(dir(canonrep))


def test_import_loads_nothing_heavy_and_nothing_that_windows_lacks():
    loaded = run_python(
        "import sys, canonrep; canonrep.encode(1); print(*sys.modules)"
    ).stdout.split()
    assert not {"torch", "numpy", "duckdb", "click", "rich", "fcntl", "canonrep.store"} & {*loaded}


def test_engine_can_be_forced(engine):
    assert run_python("import canonrep; print(canonrep.engine())").stdout.strip() == engine


def test_missing_native_engine_warns_once_and_works(monkeypatch):
    monkeypatch.delenv("CANONREP_ENGINE", raising=False)
    script = "import canonrep; print(canonrep.engine(), canonrep.encode(1), canonrep.encode(2))"
    result = run_python(WITHOUT_NATIVE + script, "-Walways")
    assert result.stdout == "portable b'1\\n' b'2\\n'\n"
    assert result.stderr.count("native engine did not load") == 1


@pytest.mark.parametrize("wanted", ["native", "fast"])
def test_forcing_a_missing_engine_is_an_error(monkeypatch, wanted):
    monkeypatch.setenv("CANONREP_ENGINE", wanted)
    for call in ("engine()", "encode(1)", "check(b'')"):
        script = (
            f"import canonrep\ntry: canonrep.{call}\nexcept canonrep.ConfigError as e: print(e)"
        )
        assert f"CANONREP_ENGINE is {wanted!r}" in run_python(WITHOUT_NATIVE + script).stdout
