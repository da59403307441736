"""A remembered fingerprint never stands for a call of another kind."""

import pytest
import torch
from conftest import DEVICE

from kernfit.kernels._shared.dispatch import fingerprints


def square():
    return torch.zeros(4, 4, dtype=torch.complex64, device=DEVICE)


CHANGES = {
    "shape": lambda x: x.view(2, 8),
    "dimensions": lambda x: x[None],
    "strides": lambda x: x.T,
    "strides in place": lambda x: x.t_(),
    "expanded": lambda x: x[:1].expand(4, 4),
    "dtype": lambda x: x.view(torch.int64),
    "dtype in place": lambda x: setattr(x, "data", x.data.view(torch.int64)) or x,
    "device": lambda x: x.to("meta"),
    "alignment": lambda x: x.new_zeros(17)[1:].view(4, 4),
    "conjugate": lambda x: x.conj(),
    "negated": lambda x: x._neg_view(),
    "absent": lambda x: None,
}


@pytest.fixture(params=[True, False], ids=["guards", "no guards"])
def memory(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(fingerprints, "_guards_work", lambda: False)
    return fingerprints.Fingerprints()


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("position", [0, 2])
def test_any_change_gives_another_key(memory, change, position):
    tensors = [square(), None, square()]
    for _ in range(2):  # the second makes a guard
        before, _ = memory.of(tensors, 0)
    tensors[position] = CHANGES[change](tensors[position])
    assert memory.of(tensors, 0)[0] != before
    assert memory.of([square(), None, square()], 0)[0] == before


def test_options_and_absent_tensors_count_and_identity_does_not(memory):
    x, y = square(), square()
    for _ in range(2):
        key, _ = memory.of([x, None, y], "causal")
    assert memory.of([x, None, y], "block")[0] != key
    assert memory.of([x, y, None], "causal")[0] != key
    assert memory.of([y, None, y], "causal") == (key, [y.data_ptr(), 0, y.data_ptr()])


def test_a_repeated_call_is_recognized_and_gives_its_own_addresses(monkeypatch):
    memory, x, y = fingerprints.Fingerprints(), square(), square()
    for _ in range(2):
        key, _ = memory.of([square(), square()], 0)
    monkeypatch.delattr(fingerprints, "fingerprint")
    assert memory.of([x, y], 0) == (key, [x.data_ptr(), y.data_ptr()])


def test_a_guard_that_sees_no_difference_is_not_used(monkeypatch):
    monkeypatch.setattr(fingerprints, "tensor_guard", lambda *_: lambda *_: True)
    assert not fingerprints._guards_work.__wrapped__()


def test_the_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(fingerprints, "MOST_OUTLINES", 3)
    memory = fingerprints.Fingerprints()
    for length in range(2, 9):
        for step in range(1, 9):
            memory.of([torch.zeros(100)[::step][:length]], 0)
    assert len(memory._seen) <= 3
    assert {len(it) for it in memory._seen.values()} == {fingerprints.MOST_ALIKE}
