"""Seeded random configs: each is read, or refused with one line."""

import contextlib
import re
from pathlib import Path
from unittest import mock

import pytest
import tomlkit
from generating import ENTRY, ONLY, parsed, requested
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from kernfit.config import reader as config
from kernfit.config.layouts import layout_names
from kernfit.errors import UserError
from kernfit.family.loading import load_families
from kernfit.spec import Input, Knob

pytestmark = pytest.mark.host

FAMILIES = load_families(Path(__file__).parent)
seeded = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(scope="module", autouse=True)
def families_are_loaded_once():
    with mock.patch.object(config, "load_families", lambda _: FAMILIES):
        yield


def valid_values(source):
    """Each key of an entry, with values for it."""
    family = source.spec
    sizes = [1, 2, 16, 21, "multiple of 16", "at most 16"]
    keys = {it.name: [*(it.choices or sizes), "dynamic"] for it in family.axes.values()}
    for it in family.all(Input):
        keys[f"layout.{it.name}"] = layout_names(it)
        keys[f"align.{it.name}"] = [16, "any"]
        for dim in it.dims[-2:]:
            products = [f"2 * {it.dims[-1]}"] * (it.dims[-1] in family.axes)
            keys[f"strides.{it.name}.{dim}"] = [0, 1, "dynamic", *products]
    keys |= {f"knobs.{it.name}": it.choices for it in family.all(Knob) if it.choices}
    keys |= {"index_bits": [32, 64], "backward": [True, False]}
    return {k: ["none" if it is None else it for it in v] for k, v in keys.items()}


VALID = {name: valid_values(it) for name, it in FAMILIES.items()}
families = st.sampled_from(sorted(VALID))
scalars = st.one_of(
    st.integers(),
    st.floats(),
    st.booleans(),
    st.dates(),
    st.text(max_size=8),
    st.sampled_from(["bf16", "any", "at most 0", "multiple of 3", "2 * ", "*", "none"]),
)
anything = scalars | st.lists(scalars | st.lists(scalars, max_size=1), max_size=2)


def table(family, pairs):
    lines = [f"{key} = {tomlkit.item(it).as_string()}\n" for key, it in pairs.items()]
    return f"[[{family}]]\n{''.join(lines)}"


@st.composite
def valid_pairs(draw, family):
    keys = draw(st.lists(st.sampled_from(list(VALID[family])), max_size=5, unique=True))
    return {it: draw(st.sampled_from(VALID[family][it])) for it in keys}


def assert_read_or_refused(text):
    try:
        variants = parsed(text).select()
    except UserError as problem:
        assert "kernels.toml" in str(problem) and "\n" not in str(problem)
    else:
        assert len({it.label for it in variants}) == len(variants)
        assert all(re.fullmatch("[a-z][a-z0-9_]{0,80}", it.name) for it in variants)


@seeded
@given(families, st.data())
def test_any_value_of_any_key(family, data):
    odd = ["layout", "align", "strides", "knobs", "sample", "sample.dtype", "dispatch"]
    key = data.draw(st.sampled_from(odd) | st.sampled_from(list(VALID[family])))
    assert_read_or_refused(table(family, {key: data.draw(anything)}))


@seeded
@given(st.sampled_from([*config.SETTINGS, *VALID]), anything)
def test_any_value_of_a_setting(key, value):
    assert_read_or_refused(tomlkit.dumps({key: value}))


@seeded
@given(st.integers(0, 75), st.integers(0, 3), st.text(max_size=3))
def test_any_slip_of_the_keyboard(start, length, typed):
    text = ONLY + ENTRY
    assert_read_or_refused(text[:start] + typed + text[start + length :])


@seeded
@given(st.binary(max_size=30), st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf"]))
def test_any_bytes(tmp_path_factory, data, mark):
    path = tmp_path_factory.getbasetemp() / "kernels.toml"
    path.write_bytes(mark + data)
    try:
        assert all(it.generic for it in config.load_config(path).select())
    except UserError as problem:
        assert str(problem).startswith(str(path))


def meaning(pairs, family):
    try:
        variants = requested(table(family, pairs))
    except UserError as problem:
        assert "no call can match" in str(problem)
        assume(False)
    return [(it.label, it.assumptions, it.knobs, it.rank) for it in variants]


@seeded
@given(families, st.data())
def test_order_case_and_quotes_change_nothing(family, data):
    pairs = data.draw(valid_pairs(family))
    retyped = {key: f" {it} ".upper() for key, it in reversed(pairs.items())}
    assert meaning(retyped, family) == meaning(pairs, family)


@pytest.mark.parametrize("family", VALID)
def test_a_name_stands_for_one_request_whatever_else_is_requested(family):
    """A rewritten file must serve the calls that an older table sends to it."""
    meanings = {}

    @settings(seeded, max_examples=100)
    @given(valid_pairs(family))
    def check(pairs):
        with contextlib.suppress(UserError):
            for it in requested(table(family, pairs)):
                request = it.assumptions, it.knobs
                assert meanings.setdefault(it.label, request) == request

    check()
    assert len(meanings) > 40
