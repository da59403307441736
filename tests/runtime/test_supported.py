"""A machine that cannot run the kernels is told so at once."""

import importlib
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from conftest import ROOT
from generating import kernfit

from kernfit.harness import workers
from kernfit.kernels._shared import launch
from kernfit.kernels._shared.launch import gpu

pytestmark = pytest.mark.host


@pytest.mark.parametrize(
    "owner, name, value, message",
    [
        (sys, "platform", "darwin", "need Linux, as Triton does; this is darwin"),
        (triton, "__version__", "3.5.1", "Triton is 3.5.1; kernfit needs 3.6 to 3.9"),
        (triton, "__version__", "3.10.0+git1", "Triton is 3.10.0.git1; kernfit needs"),
        (
            torch,
            "__version__",
            "2.9.1+rocm6.4",
            "torch is 2.9.1.rocm6.4; .* 2.11 or later",
        ),
    ],
)
def test_importing_names_what_is_unsupported(owner, name, value, message):
    with (
        mock.patch.object(owner, name, value),
        pytest.raises(ImportError, match=message),
    ):
        importlib.reload(launch)


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match="need Triton, which is not installed"):
        importlib.reload(launch)
    outcome = kernfit("verify", "--config", ROOT / "kernels.toml", "solve_tril")
    assert outcome.status == 2 and "need Triton, which is not installed" in outcome.err


def test_an_old_gpu_is_named(monkeypatch):
    monkeypatch.setattr(gpu, "INTERPRETED", False)
    monkeypatch.setattr(
        gpu, "current_target", lambda: SimpleNamespace(backend="cuda", arch=75)
    )
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    with pytest.raises(RuntimeError, match="cuda:5 has compute capability 7.5; .* 8.0"):
        gpu.gpu_of(torch.device("cuda", 5))


@pytest.mark.parametrize("value", "1 true TRUE on y Yes 0 no off 2".split() + [""])
def test_triton_interpret_is_read_as_triton_reads_it(value, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert workers.has_gpu() != triton.knobs.runtime.interpret


def test_make_installs_no_cuda_torch_for_an_amd_gpu(tmp_path):
    scope = runpy.run_path(ROOT / "tools/environment.py")["set_up_extra"].__globals__
    installed = []
    scope |= dict(AMD_DRIVER=tmp_path, ask=lambda *_: None, install=installed.append)
    scope["succeeds"] = lambda *_: False
    with pytest.raises(SystemExit, match="has an AMD GPU.*install ROCm's torch"):
        scope["set_up_extra"]("dev")
    assert not installed
