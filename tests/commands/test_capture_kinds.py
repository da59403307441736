"""From calls to entries. The calls are made on tensors that hold no data."""

import tomllib

import pytest
import torch
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from kernfit import ops
from kernfit.capture.kinds import Call, kinds_of
from kernfit.config.appending import entry_text
from kernfit.config.reader import parse_config
from kernfit.family.loading import load_families
from kernfit.kernels._shared.dispatch.explain import call_of
from kernfit.templates._shared.assumptions import broken

pytestmark = pytest.mark.host

SOURCES = load_families(ROOT / "tests")


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def facts(family, *args, **kwargs):
    return call_of(getattr(ops, family), *args, **kwargs)[1].facts


def entries(family, seen, unseen=()):
    """The entries as a config reads, having checked that it serves all these calls."""
    kinds = list(kinds_of(SOURCES[family], [Call(it) for it in seen]))
    text = "\n".join(entry_text(family, it.table) for it in kinds)
    config = parse_config(text, ROOT / "tests" / "kernels.toml")
    variants = [it for it in config.select() if not it.generic]
    for call in [*seen, *unseen]:
        assert any(not broken(it.assumptions, call) for it in variants), (text, call)
    assert all(it.is_in(config) for it in kinds)
    return tomllib.loads(text)[family]


def sliced(B, T, H=4, K=96):
    return facts("linear_attention", *empty(B, T, 3, H, K).unbind(2))


def plain(B, T, H=4, K=96, **options):
    return facts("linear_attention", *[empty(B, T, H, K)] * 3, **options)


def test_200_lengths_give_one_entry():
    calls = [sliced(1 + T % 3, T) for T in range(1, 201)]
    assert entries("linear_attention", calls, [sliced(7, 999)]) == [
        {
            **{"dtype": "bf16", "H": 4, "K": 96, "V": 96},
            "strides": {name: {"T": 3 * 4 * 96} for name in "qkv"},
            "sample": [{"B": 3, "T": 200}, {"B": 2, "T": 1}],
        }
    ]


@pytest.mark.parametrize("shape", [(1, 64), (2, 64), (2, 1), (1, 1152)])
def test_one_call_leaves_batch_and_length_open(shape):
    others = [sliced(5, 1)] + [sliced(3, 77)] * (shape[1] > 1)
    (entry,) = entries("linear_attention", [sliced(*shape)], others)
    assert entry["sample"] == dict(zip("BT", shape, strict=True))
    assert not {"B", "T"} & entry.keys()


def test_layers_of_different_widths_are_separate_kinds():
    calls = [plain(2, T, K=K) for T in (1, 9, 30) for K in (64, 96)]
    assert [it["K"] for it in entries("linear_attention", calls)] == [64, 96]


def test_every_shape_of_weight_is_a_kind():
    def layer(outputs):
        down, up = empty(2, 64, 8), empty(2, 8, outputs)
        return facts("sketched_linear", empty(5, 64), down, up, up, down)

    widths = [16, 32, 48, 64, 80, 96]
    found = entries("sketched_linear", [layer(it) for it in widths])
    assert [(it["outputs"], it["has_bias"]) for it in found] == [
        (it, False) for it in widths
    ]


def test_a_size_that_varied_is_open_and_a_factor_of_strides():
    calls = [sliced(2, 10, H) for H in range(1, 9)]
    (entry,) = entries("linear_attention", calls, [sliced(3, 11, 40)])
    assert "H" not in entry and entry["sample"]["H"] == 8
    assert entry["strides"]["q"] == {"T": "H * 288"}


def test_a_size_with_a_fixed_default_is_opened():
    calls = [facts("mul_sum", *[empty(n, 5, 2, 8)] * 2, dim=2) for n in range(1, 9)]
    (entry,) = entries("mul_sum", calls)
    assert entry["middle"] == "dynamic"


def test_named_layouts_need_no_strides():
    heads = [empty(2, 4, T, 64).transpose(1, 2) for T in (1, 5, 64)]
    (entry,) = entries(
        "linear_attention", [facts("linear_attention", x, x, x) for x in heads]
    )
    assert entry["layout"] == "head_first" and "strides" not in entry
    (entry,) = entries("mul_sum", [facts("mul_sum", empty(9, 2, 64), empty(9, 2, 1))])
    assert entry["layout"]["x1"] in ("per_row", "per_term") and "strides" not in entry


def test_time_major_tensors_get_products():
    def call(B, T):
        return facts("linear_attention", *[empty(T, B, 4, 16).transpose(0, 1)] * 3)

    (entry,) = entries("linear_attention", [call(2, 8)], [call(5, 33)])
    assert entry["strides"]["q"] == {"B": 64, "T": "B * 64"}


def test_a_slice_of_a_cache_keeps_its_stride():
    def call(T):
        return facts("linear_attention", *[empty(2, 128, 4, 16)[:, :T]] * 3)

    (entry,) = entries("linear_attention", [call(T) for T in range(1, 129)])
    assert entry["strides"]["q"] == {"B": 128 * 64}
    # One length cannot tell that from twice the length.
    (entry,) = entries("linear_attention", [call(64)], [call(7)])
    assert entry["strides"]["q"] == {"B": "multiple of 16"}


def test_strides_without_a_formula_give_one_entry():
    padded = [empty(2, T + 3, 2, 4)[:, :T] for T in range(1, 200)]
    calls = [facts("linear_attention", x, x, x) for x in padded]
    (entry,) = entries("linear_attention", calls)
    assert entry["strides"]["q"] == {"B": "multiple of 8"}


def test_dtypes_flags_and_layouts_part_kinds():
    half = facts("linear_attention", *[empty(2, 8, 4, 96, dtype=torch.half)] * 3)
    block = plain(2, 8, mask="block", chunk_size=32)
    calls = [plain(2, 8), sliced(2, 8), half, block, plain(1, 1)]
    found = entries("linear_attention", calls)
    assert len(found) == 4
    assert found == entries("linear_attention", calls[::-1])


def test_alignment_index_width_and_empty_calls():
    x = torch.empty(1 + 2 * 3 * 8)[1:].view(2, 3, 8)
    (entry,) = entries("mul_sum", [facts("mul_sum", x, x.clone())])
    assert entry["align"] == {"x0": "any"}
    (entry,) = entries("linear_attention", [plain(64, 2**17), plain(0, 5)])
    assert entry["index_bits"] == 64 and entry["sample"] == {"B": 64, "T": 2**17}
    (entry,) = entries("mul_sum", [facts("mul_sum", empty(2, 0, 3), empty(2, 0, 3))])
    assert "terms" not in entry and "sample" not in entry


def test_packed_calls_with_a_state():
    def call(n):
        x, state = empty(1, 10 * n, 2, 16), empty(n, 2, 16, 16, dtype=torch.float)
        edges = empty(n + 1, dtype=torch.int64)
        return facts("linear_attention", x, x, x, initial_state=state, cu_seqlens=edges)

    (entry,) = entries("linear_attention", [call(1), call(3)], [call(8)])
    assert entry["offsets"] == "i64" and entry["sample"]["edges"] == 4


@pytest.mark.parametrize(
    "there, backward, expected",
    [
        ("", False, True),
        ("", True, False),
        ("backward = true", True, True),
        ("B = 2", False, True),
        ("B = 3", False, False),  # fixes more, and misses the call
        ("align = 'any'", False, False),  # serves the call, and fixes less
        ("dispatch = false", False, False),
    ],
)
def test_a_kind_is_skipped_only_if_an_entry_does_as_well(there, backward, expected):
    text = f"[[linear_attention]]\ndtype = 'BF16'\nH = 4\nK = 96\nV = 96\n{there}"
    calls = [Call(plain(2, 8)), Call(plain(2, 8), backward)]
    (kind,) = kinds_of(SOURCES["linear_attention"], calls)
    config = parse_config(text, ROOT / "tests" / "kernels.toml")
    assert kind.is_in(config) == expected


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 5), min_size=4, max_size=4))
    strides = st.lists(st.sampled_from([0, 1, 2, 5, 16, 60]), min_size=4, max_size=4)
    return [empty(999).as_strided(shape, draw(strides)) for _ in range(2)]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(views(), min_size=1, max_size=8))
def test_any_calls_are_served_by_their_entries(pairs):
    calls = [facts("mul_sum", *it) for it in pairs]
    assert 1 <= len(entries("mul_sum", calls)) <= len(calls)


def trimmed(T, length):
    """As a padded convolution's result is cut back to its input's length."""
    return facts("causal_conv1d", empty(2, 24, length)[..., :T].mT, empty(24, 4))


@pytest.mark.parametrize("lengths", [[37], [12], [12, 28], [10, 21, 50], range(5, 30)])
def test_a_stride_that_exceeds_the_length_stays_open(lengths):
    seen, unseen = ([trimmed(T, T + 4) for T in it] for it in (lengths, [13, 1001]))
    (entry,) = entries("causal_conv1d", seen, unseen)
    assert entry["strides"]["x"].get("D", "dynamic") == "dynamic"


def test_a_stride_that_outlasts_a_change_of_length_is_fixed():
    (entry,) = entries("causal_conv1d", [trimmed(T, 101) for T in (10, 21)])
    assert entry["strides"]["x"]["D"] == 101
