"""Calls that are planned for a Hopper of so many SMs. Without one, Gluon runs in its model."""

import contextlib

import pytest
import torch
from conftest import DEVICE, GPU, ROOT

from kernfit.harness.loading import load_package
from kernfit.harness.running import Runner

PACKAGE = load_package(ROOT / "generated")
NEEDS_HOPPER = pytest.mark.skipif(
    GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90"
)


@contextlib.contextmanager
def on_sms(count, operation="gated_delta_rule", kernel="pipelined_sweep"):
    """Some call within must launch that kernel."""
    runner, steering = Runner(PACKAGE, operation, whole=True), PACKAGE.runtime(
        "steering"
    )
    gpu = PACKAGE.runtime("gpu").Gpu("sm_90", count, 232448, 90)
    with steering.steered(steering.Steering({}, backend=runner, gpu=gpu)):
        yield runner
    names = {it.kernel.fn.__name__ for plan in runner.plans for it in plan.launches}
    assert kernel in names


def inputs(B, T, H=1, HV=2, per_channel=False):
    q, k, v = (
        torch.randn(B, T, it, 128, device=DEVICE).bfloat16() for it in (H, H, HV)
    )
    g, beta = torch.rand(2, B, T, HV, device=DEVICE)
    g = 4 * torch.rand(v.shape, device=DEVICE) if per_channel else g
    return [q, k, v, g / -20, beta.bfloat16()]


def rule(*tokens, **keywords):
    return PACKAGE.function("gated_delta_rule")(*tokens, l2norm=True, **keywords)
