from hypothesis import given, settings
from hypothesis import strategies as st

import canonrep
from fuzz import oracle, strategies

thoroughly = settings(settings.get_profile("fuzz"))


@thoroughly
@given(strategies.json_values(strategies.ints))
def test_python_profile_equals_the_standard_library(value):
    expected = oracle.reference(value)
    for engine in (oracle.NATIVE, oracle.PORTABLE):
        assert oracle.outcome(engine, canonrep.encode, value) == expected
        assert oracle.outcome(engine, canonrep.validate, expected) == value


@thoroughly
@given(strategies.json_values(strategies.safe_ints))
def test_rfc8785_profile_equals_the_rfc8785_package(value):
    expected = oracle.reference(value, "rfc8785")
    for engine in (oracle.NATIVE, oracle.PORTABLE):
        assert oracle.outcome(engine, canonrep.encode, value, profile="rfc8785") == expected
        assert oracle.outcome(engine, canonrep.validate, expected, profile="rfc8785") == value


@thoroughly
@given(strategies.arrays)
def test_an_array_encodes_as_its_list(array):
    expected = oracle.outcome(oracle.PORTABLE, canonrep.encode, array.tolist(), coerce=True)
    assert oracle.outcome(oracle.NATIVE, canonrep.encode, array, coerce=True) == expected


@thoroughly
@given(strategies.documents())
def test_check_agrees_with_parse_encode_and_compare(data):
    oracle.assert_scans_rightly(data)


@thoroughly
@given(strategies.number_tokens)
def test_a_number_passes_only_in_its_one_spelling(token):
    oracle.assert_scans_rightly(token)
    oracle.assert_scans_rightly(b"[" + b"1," * 9 + token + b",2" * 40 + b"]\n")


@thoroughly
@given(
    strategies.any_values,
    st.integers(0, 300) | st.just(2**20),
    st.sampled_from(oracle.PROFILES),
    st.booleans(),
)
def test_engines_agree_on_any_value_and_limit(value, limit, profile, coerce):
    oracle.assert_encodes_alike(value, limit, profile, coerce)
