"""What a family declares holds, and the text in it stays text."""

import pytest
import torch
from conftest import DEVICE
from own_family import Own

from kernfit.errors import UserError
from kernfit.harness.cases import sample_cases, typical_case
from kernfit.harness.jobs import cached_config
from kernfit.spec import Family, Size

COPY = """
@triton.jit
def copy():
    i = tl.program_id(0)
    store(y[i], load(x[i]) * FACTOR)

def launch():
    FACTOR = {}
    copy[n]()
"""
ENTRY = "[[own]]\nn = {}\n"


def copying(folder, more, entries="", factor="1"):
    declarations = f'Size("n", "items"), Input("x", "n"), Output("y", "n"), {more}'
    reference = "def reference(x):\n    return x\n"
    return Own(folder, declarations, COPY.format(factor), reference, entries)


def ones(n):
    return torch.ones(n, device=DEVICE)


def test_two_rules_with_one_message_both_hold(tmp_path):
    ops = copying(tmp_path, 'Rule("n > 2", "bad n"), Rule("n < 6", "bad n")').ops()
    assert ops.own(ones(3)).tolist() == [1, 1, 1]
    for n in (2, 6):
        with pytest.raises(ValueError, match="^bad n$"):
            ops.own(ones(n))


def test_braces_in_a_message_stay_text(tmp_path):
    rule = """Rule("n == 5", "{n} of {dtype!r} is not in {5}, {}, {m} or {n.real} {")"""
    project = copying(tmp_path, rule)
    rest = " is not in {5}, {}, {m} or {n.real} {"
    with pytest.raises(ValueError) as raised:
        project.ops().own(ones(3))
    assert str(raised.value) == "3 of 'float32'" + rest
    project.configure('families = ["own"]\n' + ENTRY.format(4) + 'dtype = "fp32"')
    assert project.refusal().endswith(f"no call can match: 4 of 'float32'{rest}\n")


def test_quotes_and_backslashes_in_choices_stay_text(tmp_path):
    choices = ('a"b', "a'b", "a\\b", "../a.b")
    entry = '[[own]]\nmode = ["a\'b", "a\\\\b", "../a.b"]\nn = 1\n'
    factor = f"2 if mode == {choices[1]!r} else 3 if mode == {choices[2]!r} else 4"
    project = copying(tmp_path, f'Flag("mode", "", {choices!r})', entry, factor)
    ops = project.ops()
    assert ops.own(ones(1)).item() == 4
    assert [ops.own(ones(1), mode=it).item() for it in choices] == [4, 2, 3, 4]
    names = {ops.explain("own", ones(1), mode=it).variant for it in choices}
    assert len(names) == 4 and all(it.isidentifier() for it in names)
    assert names <= {it.stem for it in (project.out / "own").iterdir()}


@pytest.mark.host
@pytest.mark.parametrize(
    "limits, samples, typical",
    [
        (dict(maximum=256), (5, 70), 256),
        (dict(maximum=4), (4,), 4),
        (dict(maximum=256, typical=128), (5, 70), 128),
        (dict(choices=(16, 64)), (16, 64), 64),
    ],
)
def test_samples_keep_within_a_size(limits, samples, typical):
    size = Size("n", "items", **limits)
    assert (size.samples, size.typical) == (samples, typical)
    assert typical_case(Family("", [size], {}), {}, {}).values == {"n": typical}


@pytest.mark.host
def test_a_rule_that_no_sample_meets_is_explained(tmp_path):
    rule = 'Rule("n % 3 == 0", "n is {n}")'
    project = copying(tmp_path, rule, ENTRY.format('"at most 20"'))
    words = "no sample meets the rule `n % 3 == 0` (n is {}); give the "
    expected = words.format(5) + "family's sizes `samples` that do"
    assert project.problems() == [expected] * 2
    with pytest.raises(UserError) as raised:
        sample_cases(cached_config(project.config).select()[0])
    assert words.format(20) + "entry a `sample`" in str(raised.value)


def test_an_input_named_as_in_the_first_release_keeps_its_meaning(
    tmp_path, monkeypatch
):
    more = 'Size("T", ""), Input("initial", "T"), Input("cu_seqlens", "n", "int32")'
    ops = copying(tmp_path, more).ops()
    edges = torch.tensor([0, 4], dtype=torch.int32, device=DEVICE)
    monkeypatch.setenv("KERNFIT_CHECK", "1")
    assert ops.own(ones(2), ones(4), edges).tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"cu_seqlens\[1\] is 4; expected 0 to 3"):
        ops.own(ones(2), ones(3), edges)
    with pytest.raises(TypeError, match="^initial_state has dtype float16"):
        ops.own(ones(2), ones(4).half(), edges)
