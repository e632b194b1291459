import copy
import pickle

import pytest

import canonrep
from canonrep.codec import provenance
from canonrep.codec.profiles import PYTHON

# Only the full check refuses this, so storing it shows which check ran.
MISSPELLED = b'{"a":1.50}\n'


def reports_in(folder):
    return sorted(path.name for path in folder.glob("*.json"))


def error_from(data, folder, **options):
    with pytest.raises(canonrep.Error) as caught:
        canonrep.persist(data, folder, **options)
    assert reports_in(folder) == []
    return caught.value


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b'{"a":1,"a":2}\n', "duplicate_key"),
        (b'{"2":0,"10":0}\n', "key_order"),
        (b'{"a":"\\ud800"}\n', "surrogate"),
        (b'{"a":1,"\\u0061":2}\n', "duplicate_key"),
        (b'{"\\ud834\\udd1e":1,"\xf0\x9d\x84\x9e":2}\n', "duplicate_key"),
        (b'{"a":[1,2', "truncated"),
        (b'{"a":1.50,"b":[}\n', "syntax"),
        (b'{"a":1}', "missing_newline"),
    ],
)
def test_tagged_bytes_are_refused_for_keys_surrogates_and_structure(tmp_path, data, reason):
    tagged = error_from(provenance.tag(data, PYTHON), tmp_path)
    plain = error_from(data, tmp_path)
    assert tagged.reason == reason
    assert (type(tagged), str(tagged), vars(tagged)) == (type(plain), str(plain), vars(plain))


def test_only_spelling_is_trusted_and_only_by_persist(tmp_path):
    data = provenance.tag(MISSPELLED, PYTHON)
    assert canonrep.persist(data, tmp_path).read_bytes() == MISSPELLED
    for function in (canonrep.check, canonrep.validate):
        with pytest.raises(canonrep.NotCanonicalError):
            function(data)


def with_token(kind, token):
    def make(data):
        forged = kind(data)
        vars(forged)["_token"] = token
        return forged

    return make


@pytest.mark.parametrize(
    "derive",
    [
        bytes,
        bytearray,
        memoryview,
        copy.copy,
        copy.deepcopy,
        lambda data: data[:],
        lambda data: data + b"",
        lambda data: type(data)(data),
        *(lambda data, n=n: pickle.loads(pickle.dumps(data, n)) for n in range(6)),
        with_token(type("Child", (provenance.Encoded,), {}), provenance.TOKENS[PYTHON]),
        with_token(provenance.Encoded, provenance.Token(PYTHON, 0)),
    ],
)
def test_anything_made_from_tagged_bytes_gets_the_full_check(tmp_path, derive):
    derived = derive(provenance.tag(MISSPELLED, PYTHON))
    assert error_from(derived, tmp_path).reason == "number_spelling"


def test_the_mark_cannot_be_changed_by_accident():
    data = canonrep.encode(1)
    with pytest.raises(AttributeError):
        data.note = "mine"
    with pytest.raises(AttributeError):
        del data._token


def test_tagged_and_plain_bytes_give_the_same_file(tmp_path):
    data = canonrep.encode({"step": 1, "text": "é"})
    one, other = (
        canonrep.persist(data, tmp_path / "a"),
        canonrep.persist(bytes(data), tmp_path / "b"),
    )
    assert (one.name, one.read_bytes()) == (other.name, other.read_bytes())
    assert hash(data) == hash(bytes(data))


def test_tagged_bytes_keep_their_profile_and_get_the_full_check_of_another(tmp_path):
    data = canonrep.encode({"é": 1.0}, profile="rfc8785")
    assert error_from(data, tmp_path, profile="python").reason == "missing_newline"
    assert error_from(bytes(data), tmp_path).reason == "missing_newline"
    assert canonrep.persist(data, tmp_path).read_bytes() == '{"é":1}'.encode()


def test_tagged_bytes_keep_their_limit_unless_another_is_named(tmp_path):
    data = canonrep.encode("x" * 2**24, limit=2**25)
    assert error_from(bytes(data), tmp_path).limit == 2**24
    assert error_from(data, tmp_path, limit=100).limit == 100
    assert canonrep.persist(data, tmp_path).stat().st_size == len(data)


@pytest.mark.parametrize("derive", [lambda data: data, bytes])
def test_schema_applies_on_both_paths(tmp_path, derive):
    data = derive(canonrep.encode([1, "x"]))
    assert error_from(data, tmp_path, schema=list[int]).path == "$[1]"
    assert canonrep.persist(data, tmp_path, schema=tuple[int, str]).exists()
