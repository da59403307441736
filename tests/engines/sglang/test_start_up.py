"""What the plug-in decides before the first request, and that it is idle unless asked for."""

import argparse
import importlib.metadata
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from deployment import Failed, deploy
from generating import python
from scripts import drafts, start_only, two_prompts
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.attention.mamba import mamba2_precompile
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_context
from sglang.srt.server_args import ServerArgs
from without_gpu import allow_stock_kernels

from kernfit.templates._engines.sglang import modes
from kernfit.templates._engines.sglang import private_sglang as sglang

LEAVES = "kernfit leaves this model to SGLang: "


def is_stock(rank):
    """The backend, the layers and the pools."""
    assert type(rank.backend).__module__.startswith("sglang.")
    assert not any("forward" in vars(it) for it in rank.layers)
    stock = rank.runner.model_config.hf_text_config.mamba2_cache_params.shape
    assert rank.pool.mamba_cache.temporal.shape[2:] == stock.temporal


def assert_left(reports, reason):
    (line,) = reports[0].lines
    assert line.startswith(LEAVES) and reason in line


def test_unasked_the_entry_point_imports_nothing_heavy(monkeypatch):
    monkeypatch.delenv("KERNFIT_KERNELS", raising=False)
    loaded = python(
        "-c",
        "import sys, importlib.metadata as metadata\n"
        "(it,) = metadata.entry_points(group='sglang.srt.plugins', name='kernfit')\n"
        "it.load()()\n"
        "print(*sys.modules)",
    ).split()
    assert "kernfit.templates._engines.sglang.plugin" in loaded
    assert not {"torch", "triton", "sglang", "jinja2", "kernfit.kernels"} & set(loaded)


def test_unasked_nothing_is_hooked():
    def script(rank):
        is_stock(rank)
        assert not HookRegistry._patched

    (report,) = deploy("qwen3_5", script, kernels="")
    assert not report.lines


@pytest.mark.parametrize("package", ["no_such_package", "json"])
def test_a_wrong_package_is_named(package):
    with pytest.raises(Failed, match=f"KERNFIT_KERNELS is '{package}'; expected"):
        deploy("qwen3_5", start_only, kernels=package)


def test_another_release_is_left_alone(monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata,
        "version",
        lambda name: "1.0.2" if name == "sglang" else version(name),
    )
    monkeypatch.setattr("multiprocessing.parent_process", lambda: None)
    assert_left(deploy("qwen3_5", is_stock), "this is SGLang 1.0.2")


def test_a_build_that_lacks_a_name_is_left_alone():
    said = python(
        "-c",
        "import logging, os, sys\n"
        "logging.basicConfig(stream=sys.stdout)\n"
        "os.environ['KERNFIT_KERNELS'] = 'kernfit'\n"
        "sys.modules['sglang'] = None\n"
        "from kernfit.templates._engines.sglang.plugin import register\n"
        "register()",
    )
    assert LEAVES in said and "differs from release" in said and "'sglang." in said


def test_a_hook_that_did_not_apply_is_named(monkeypatch):
    apply = HookRegistry._apply_target

    def fail(target, hooks):
        assert not target.endswith("attn_backend_wrapper")
        apply(target, hooks)

    monkeypatch.setattr(HookRegistry, "_apply_target", fail)
    assert_left(deploy("qwen3_5", is_stock), "could not hook attn_backend_wrapper")


def test_an_unknown_model_is_named():
    assert_left(deploy("llama", start_only), "does not know LlamaForCausalLM")


@pytest.mark.parametrize(
    "reason, model, options",
    [
        ("trees of drafts", "qwen3_5", drafts(speculative_eagle_topk=2)),
        ("--speculative-num-draft-tokens above 8", "qwen3_5", drafts(count=8)),
        (
            "drafts with states in bfloat16",
            "qwen3_5",
            drafts(mamba_ssm_dtype="bfloat16"),
        ),
        (
            "a draft model with recurrent",
            "qwen3_5",
            drafts("STANDALONE", drafter="granite"),
        ),
        (
            "--enable-linear-replayssm",
            "qwen3_5",
            {"enable_linear_replayssm": True, "disable_radix_cache": True},
        ),
        ("a group of its norm spans ranks", "nemotron", {"tp_size": 2}),
        ("layers have no norm", "falcon", {"config": {"mamba_rms_norm": False}}),
        ("activation is gelu", "nemotron", {"config": {"mamba_hidden_act": "gelu"}}),
        (
            "gdn_round_beta_to_input_dtype",
            "qwen3_5",
            {"config": {"gdn_round_beta_to_input_dtype": True}},
        ),
        (
            "a stage of the pipeline has no recurrent layer",
            "nemotron",
            {"pp_size": 2, "config": {"hybrid_override_pattern": "*MM"}},
        ),
    ],
)
def test_what_is_left_to_sglang(reason, model, options):
    assert_left(deploy(model, is_stock, **options), reason)


def test_sglang_serves_what_was_left_to_it():
    config = {"gdn_round_beta_to_input_dtype": True}
    reports = deploy("qwen3_5", two_prompts, config, before=allow_stock_kernels)
    assert_left(reports, "gdn_round_beta_to_input_dtype")
    reports[0].assert_accurate()


@contextmanager
def resolved(**options):
    """As if SGLang had settled on these, which it would refuse on a CPU."""
    before = {name: sglang.option(name) for name in options}
    get_context().override("test", **options)
    yield
    get_context().override("test", **before)


def test_modes_that_need_a_gpu_are_named():
    left = [{name: True} for name in modes.UNSERVED]
    left += [{"attn_cp_size": 2}, {"dcp_size": 2}, {"offload_group_size": 2}]
    left += [{"speculative_algorithm": it} for it in ("NGRAM", "DFLASH", "DSPARK")]
    left += [{"enable_deterministic_inference": True}]
    on_pools = [{name: True} for name in modes.READERS]
    on_pools += [{"disaggregation_mode": it} for it in ("prefill", "decode")]

    def script(rank):
        def said():
            mixers = list(rank.backend._served.mixers.values())
            leaving = modes.reasons_to_leave(rank.runner, mixers, [])
            return " ".join(leaving), " ".join(modes.reasons_for_pools(rank.runner))

        parser = argparse.ArgumentParser()
        ServerArgs.add_cli_args(parser)
        flags = set(re.findall(r"--[\w-]+", parser.format_usage()))
        assert said() == ("", "")
        for which, cases in enumerate([left, on_pools]):
            for options in cases:
                with resolved(**options):
                    reasons = said()
                (flag,) = ("--" + it.replace("_", "-") for it in options)
                assert flag in reasons[which] and not (which and reasons[0]), options
                assert set(re.findall(r"--[\w-]+", reasons[which])) <= flags, options
        with (
            resolved(speculative_algorithm="EAGLE", speculative_eagle_topk=1),
            mock.patch.object(modes, "max_drafts", lambda: 3),
        ):
            assert said()[0] == ""
            with resolved(pp_size=2):
                assert "drafts with --pp-size 2" in said()[0]
            with mock.patch.object(
                rank.runner.model_config, "attention_arch", AttentionArch.SSM
            ):
                assert "drafts for a model without attention" in said()[0]
        with mock.patch.object(sglang, "require_mlp_sync", lambda: True):
            assert "DP attention" in said()[0]
        with mock.patch.object(rank.runner, "device", "npu"):
            assert "not a GPU of NVIDIA's" in said()[0]
        with (
            mock.patch.object(rank.runner, "device", "cuda"),
            mock.patch.object(torch.cuda, "get_device_capability", lambda: (7, 5)),
        ):
            assert "capability is 7.5" in said()[0]
        sglang.option("cuda_graph_config").prefill.backend = "full"
        assert "--cuda-graph-backend-prefill full" in said()[0]

    assert deploy("qwen3_5", script)[0].lines


def test_sglang_budgets_for_the_pages_and_keeps_no_states_for_drafts():
    def script(rank):
        states = rank.pool.mamba_cache
        slot = states.conv[0][:, 0].nbytes + states.temporal[:, 0].nbytes
        assert sglang.state_parameters(rank.runner).mamba_cache_per_req == slot
        assert states.intermediate_ssm is None
        # On a GPU, Nemotron would otherwise run SGLang's convolution on this pool.
        assert not any(
            map(mamba2_precompile.conv_cache_needs_own_compile, states.conv[0])
        )

    (report,) = deploy("nemotron", script, **drafts())
    assert "on its cache" in report.lines[0]
