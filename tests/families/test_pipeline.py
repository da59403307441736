"""The pipelined sweep, against float64."""

from itertools import accumulate

import pytest
import torch
from conftest import DEVICE, GPU
from pipelining import NEEDS_HOPPER, PACKAGE, inputs, on_sms, rule
from seeding import seeded as seeded
from traffic import Layer, integers, serve

from kernfit.harness.running import Runner
from kernfit.harness.sampling import mapped, relative_error, widened
from kernfit.templates.gated_delta_rule.reference import reference

pytestmark = NEEDS_HOPPER


def is_kdas(kernel):
    return kernel == "solve_channels_ahead"


def truth(*tokens, **keywords):
    wide = {name: mapped(widened, it) for name, it in keywords.items()}
    return reference(*map(widened, tokens), l2norm=True, **wide)


@pytest.mark.parametrize(
    "sms, longest, kernel",
    [
        (16, 480, "solve_ahead"),
        (32, 960, "solve_ahead"),
        (4, 2000, "fused_sweep"),
        (76, 4100, "pipelined_transitions"),
        (132, 960, "pipelined_sweep"),
        (27, 1700, "solve_channels_ahead"),
        (40, 2500, "solve_channels_ahead"),
    ],
    ids="two_groups one_group fused segments brief kda_two_groups kda_one".split(),
)
def test_packed_sequences_keep_apart(sms, longest, kernel):
    """One is empty, one is NaN, and no sequence has the last tokens."""
    lengths = [70, 0, 3, longest]
    edges = integers([0, *accumulate(lengths)])
    tokens = inputs(1, sum(lengths) + 5, per_channel=is_kdas(kernel))
    states = dict(initial_state=torch.randn(4, 2, 128, 128, device=DEVICE))
    states |= dict(cu_seqlens=edges, output_final_state=True)
    expected, final = truth(*tokens, **states)
    for it in tokens[:3]:
        it[:, 70:73] = torch.nan
    with on_sms(sms, kernel=kernel):
        o, state = rule(*tokens, **states)
    clean = torch.arange(o.shape[1], device=DEVICE).add(-70).div(3).floor() != 0
    assert relative_error(o[:, clean], expected[:, clean]) < 1e-2
    assert relative_error(state[[0, 3]], final[[0, 3]]) < 1e-2
    assert torch.equal(state[1], states["initial_state"][1]) and not o[:, -5:].any()


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_batch_of_rows(per_channel):
    tokens = inputs(2, 300, 2, 2, per_channel)
    with on_sms(16):
        o, _ = rule(*tokens)
    assert relative_error(o, truth(*tokens)[0]) < 1e-2


@pytest.mark.parametrize(
    "sms, T, kernel",
    [
        (2, 530, "fused_sweep"),
        (20, 5200, "pipelined_transitions"),
        (132, 270, "pipelined_sweep"),
        (7, 530, "solve_channels_ahead"),
    ],
)
def test_rows_end_in_their_states(sms, T, kernel):
    tokens = inputs(1, T, per_channel=is_kdas(kernel))
    with on_sms(sms, kernel=kernel):
        found = rule(*tokens, output_final_state=True)
    expected = truth(*tokens, output_final_state=True)
    assert max(map(relative_error, found, expected)) < 1e-2


@pytest.mark.parametrize("edges", [(0, 700, 0, 800), (600, 0, 800, 30)])
@pytest.mark.parametrize(
    "sms, T, kernel", [(24, 800, "solve_ahead"), (20, 1280, "solve_channels_ahead")]
)
def test_no_sweep_waits_for_the_chunks_of_malformed_offsets(
    edges, sms, T, kernel, monkeypatch
):
    if not GPU:
        from kernfit.harness.memory import Watch

        def inside(watch, pointers, mask, *_):
            list(watch._locate(pointers, mask, "access"))

        monkeypatch.setattr(Watch, "_load", inside)
        monkeypatch.setattr(Watch, "_store", inside)
        monkeypatch.setattr(Runner, "_check_written", lambda *_: None)
    tokens = inputs(1, T, per_channel=is_kdas(kernel))
    with on_sms(sms, kernel=kernel):
        o, _ = rule(*tokens, cu_seqlens=integers(edges))
    assert o.cpu().shape == (1, T, 2, 128)


@pytest.mark.gpu
def test_float64_starts_after_the_amplifications_are_written():
    with on_sms(2, kernel="fused_sweep") as runner:
        rule(*inputs(1, 200))
    redo = runner.plan.launches[-1]
    assert redo.kernel.fn.__name__ == "sweep_float64"
    assert not redo.options.get("launch_pdl")


@pytest.mark.parametrize("sms, kernel", [(4, "fused_sweep"), (24, "solve_ahead")])
def test_heads_that_lie_apart(sms, kernel):
    tokens = inputs(1, 300, 2, 4)
    tokens[0] = tokens[0].transpose(1, 2).contiguous().transpose(1, 2)
    with on_sms(sms, kernel=kernel):
        o, _ = rule(*tokens)
    assert relative_error(o, truth(*tokens)[0]) < 1e-2


@pytest.mark.parametrize(
    "sms, kernel",
    [
        (2, "fused_sweep"),
        (12, "solve_ahead"),
        (132, "pipelined_sweep"),
        (7, "solve_channels_ahead"),
    ],
)
@pytest.mark.parametrize("noise, beta", [(0.003, 0.9), (0.5, 2.0), (30, 1e-7)])
def test_hard_heads_go_to_float64(sms, kernel, noise, beta):
    """Keys that are nearly equal, or alike and reflected. A small β is not hard."""
    q, k, v, g, betas = inputs(1, 512, per_channel=is_kdas(kernel))
    k = torch.randn(128, device=DEVICE).bfloat16() + noise * k
    tokens = q, k, v, g * 0, torch.full_like(betas, beta)
    with on_sms(sms, kernel=kernel):
        found = rule(*tokens, output_final_state=True)
    errors = [*map(relative_error, found, truth(*tokens, output_final_state=True))]
    assert max(errors) < 1e-2 and (errors[1] < 1e-5) == (beta > 0.5)


@pytest.mark.parametrize(
    "kind, store, sizes, sms, prompt",
    [
        ("delta", "compact", (1, 1, 128, 128), 11, 900),
        ("delta", "pools", (1, 1, 128, 128), 11, 900),
        ("kda", "compact", (1, 1, 128, 128), 8, 700),
        ("mamba", "compact", (1, 8, 128, 64), 12, 600),
        ("mamba", "pools", (1, 8, 128, 64), 12, 600),
    ],
)
def test_a_servers_traffic(kind, sizes, sms, prompt, store):
    layer = Layer(kind, *sizes)
    layer.function = PACKAGE.function(operation := layer.function.__name__)
    with on_sms(sms, operation):
        errors = serve(layer, store, seed=1, calls=8, rows=3, prompts=(prompt,))
    assert max(errors.values()) < 1e-2


@pytest.mark.parametrize(
    "kind, sms, T, kernel",
    [
        ("delta", 2, 600, "fused_sweep"),
        ("delta", 12, 600, "solve_ahead"),
        ("delta", 132, 600, "pipelined_sweep"),
        ("delta", 36, 4200, "pipelined_transitions"),
        ("kda", 14, 900, "solve_channels_ahead"),
    ],
)
def test_a_mixer_that_keeps_no_pool(kind, sms, T, kernel):
    """Its second sequence has nearly equal keys, and no sequence the last tokens."""
    layer = Layer(kind, 1, 2, 128, 128, log_rates=(-12, -1))
    layer.function = PACKAGE.function("gated_delta_mixer")
    tokens = layer.tokens(T)
    tokens[0][:, -205:, 128:256] = layer.randn(128) + 0.003 * layer.randn(1, 205, 128)
    batch = dict(cu_seqlens=integers([0, T - 205, T - 5]), output_final_state=True)
    with on_sms(sms, "gated_delta_mixer", kernel):
        found = layer(tokens, **batch)
    assert max(map(relative_error, found, layer.truth(tokens, **batch))) < 1e-2
    assert not found[0][:, -5:].any()


@pytest.mark.parametrize("H, HV", [(2, 6), (1, 4)])
def test_value_heads_share_their_keys_in_pairs_or_not_at_all(H, HV):
    tokens = inputs(1, 200, H, HV)
    with on_sms(4 * HV + 1, kernel="solve_ahead"):
        found = rule(*tokens, output_final_state=True)
    assert (
        max(map(relative_error, found, truth(*tokens, output_final_state=True))) < 1e-2
    )


@pytest.mark.parametrize("kind", ["delta", "kda"])
def test_a_head_that_runs_in_float64_starts_from_its_own_state(kind):
    """Only the second sequence has nearly equal keys."""
    layer, T = Layer(kind, 1, 1, 128, 128, log_rates=(-12, -12)), 300
    layer.function = PACKAGE.function("gated_delta_mixer")
    tokens, pools = layer.tokens(2 * T), layer.pools(2)
    tokens[0][:, T:, 128:256] = layer.randn(128) + 0.003 * layer.randn(1, T, 128)
    tokens[3] += 3
    pools["state"].normal_()
    batch = dict(cu_seqlens=integers([0, T, 2 * T]), slots=integers([1, 0]))
    if kind == "kda":  # as its entry has them
        pools["state"] = pools["state"].contiguous()
        pools["conv_state"] = pools["conv_state"].new_zeros(2, layer.D, 4)
        del batch["slots"]
    wide = {name: it.double() for name, it in pools.items()}
    expected = layer.truth(tokens, **batch, **wide)
    with on_sms(12, "gated_delta_mixer"):
        y = layer(tokens, **batch, **pools)
    assert relative_error(y, expected) < 1e-2
    errors = [
        relative_error(*it) for it in zip(pools["state"], wide["state"], strict=True)
    ]
    first, second = errors if kind == "kda" else reversed(errors)
    assert second < 1e-3 < first < 1e-2


def test_the_portable_kernels_step_in():
    steering, plans = PACKAGE.runtime("steering"), []
    runner = Runner(PACKAGE, "gated_delta_rule", whole=True)

    def refusing(plan, device):
        plans.append([it.kernel.fn.__name__ for it in plan.launches])
        if "pipelined_sweep" in plans[-1]:
            raise PACKAGE.runtime("plan").DoesNotFit
        return runner(plan, device)

    tokens, gpu = inputs(1, 100), PACKAGE.runtime("gpu").Gpu("sm_90", 12, 232448, 90)
    with steering.steered(steering.Steering({}, backend=refusing, gpu=gpu)):
        o, _ = rule(*tokens)
    assert len(plans) == 2 and "sweep" in plans[1] and runner.ran == "qwen3_5_prefill"
    assert relative_error(o, truth(*tokens)[0]) < 1e-2
