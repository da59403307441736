"""What is left to vLLM is named at start-up, and then nothing is changed."""

import logging
import sys
import types

import null_connector
import pytest
import torch
import transformers
from cpu_engine import CudaOnCpu, idle, layers_of
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.platforms.interface import PlatformEnum
from vllm_models import rewrite, saved
from vllm_runs import drafting

from benchmarks.vllm_engine import LEAN, pages_of
from kernfit.templates._engines.vllm import layers, plugin, refusals


@pytest.fixture
def said(caplog, monkeypatch):
    records = []
    monkeypatch.setattr(plugin.LOG, "handle", records.append)
    caplog.set_level(logging.INFO, plugin.LOG.name)
    return lambda: [it.getMessage() for it in records]


def test_one_line_says_what_is_served(tmp_path, said):
    saved(tmp_path, "mamba2")
    with idle(tmp_path):
        assert said() == [
            "kernfit serves 1 layers of Mamba2ForCausalLM with the kernels of kernfit, on vLLM's own states"
        ]


@pytest.mark.parametrize(
    "name, changes, options, reason",
    [
        ("qwen3_5", {}, dict(dtype="float16"), "the model's dtype is torch.float16"),
        (
            "falcon_h1",
            dict(mamba_rms_norm=False),
            {},
            "mixer is not served, as it has no norm",
        ),
        ("mamba2", dict(hidden_act="relu"), {}, "its convolution's activation is relu"),
    ],
)
def test_the_engine_starts_on_its_own_layers(
    name, changes, options, reason, tmp_path, said
):
    saved(tmp_path, name, **changes)
    with idle(tmp_path, **options) as engine:
        assert layers_of(engine) and not pages_of(engine)
        assert all(
            it.get_attn_backend().get_name() != "KERNFIT" for it in layers_of(engine)
        )
        assert "kernfit" not in engine.vllm_config.additional_config
    (line,) = said()
    assert line.startswith("kernfit leaves the model to vLLM: ") and reason in line


def test_a_model_without_such_layers(tmp_path, said):
    sizes = dict(
        vocab_size=50, hidden_size=32, intermediate_size=32, num_hidden_layers=1
    )
    transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"], num_attention_heads=1, **sizes
    ).save_pretrained(tmp_path)
    with idle(tmp_path, load_format="dummy"):
        assert said()[0].endswith("ForCausalLM is not a model that it serves")


def bounded(values, weights):
    values["linear_attn_config"]["gate_lower_bound"] = -5.0
    return values, weights


def test_a_gate_with_a_lower_bound(tmp_path, said):
    saved(tmp_path, "kimi_linear")
    rewrite(tmp_path, bounded)
    with idle(tmp_path) as engine:
        assert not pages_of(engine) and said()[0].endswith("its gate has a lower bound")


def test_a_norm_that_spans_ranks(tmp_path):
    saved(tmp_path, "mamba2", n_groups=1)
    with idle(
        tmp_path, tensor_parallel_size=2, distributed_executor_backend="mp"
    ) as engine:
        assert not pages_of(engine)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    saved(folder, "qwen3_5")
    return folder


def config_of(folder, **options):
    arguments = EngineArgs(str(folder), **LEAN | dict(max_model_len=128) | options)
    return arguments.create_engine_config()


CONNECTOR = KVTransferConfig(**null_connector.CONFIG)


@pytest.mark.parametrize(
    "options, reason",
    [
        (dict(use_replayssm=True), "--use-replayssm is given"),
        (dict(runner="pooling"), "the runner is pooling"),
        (
            dict(additional_config={"decode_backend": "latency_specialized"}),
            "--monokernel is given",
        ),
        (
            dict(speculative_config=dict(method="ngram", num_speculative_tokens=8)),
            "there are 8 drafts, and a cache holds 7",
        ),
        (
            dict(speculative_config=drafting("ngram"), kv_transfer_config=CONNECTOR),
            "drafts need kernfit's cache, which a KV connector cannot read",
        ),
    ],
)
def test_a_mode_is_named(options, reason, folder):
    assert list(refusals.of_modes(config_of(folder, **options), layers.Qwen)) == [
        reason
    ]


# vLLM accepts these only with other hardware or models, so they are set afterwards.
@pytest.mark.parametrize(
    "part, field, value, reason",
    [
        (
            "cache_config",
            "mamba_ssm_cache_dtype",
            "int8",
            "--mamba-ssm-cache-dtype is int8",
        ),
        (
            "mamba_config",
            "enable_stochastic_rounding",
            True,
            "stochastic-rounding is given",
        ),
        (
            "parallel_config",
            "decode_context_parallel_size",
            2,
            "--decode-context-parallel-size",
        ),
        (
            "parallel_config",
            "prefill_context_parallel_size",
            2,
            "--prefill-context-parallel-size",
        ),
        ("parallel_config", "enable_dbo", True, "--enable-dbo"),
        (
            "speculative_config",
            "method",
            "draft_model",
            "the speculative method is draft_model",
        ),
        (
            "speculative_config",
            "enable_adaptive_verification",
            True,
            "adaptive verification",
        ),
    ],
)
def test_a_setting_is_named(part, field, value, reason, folder):
    config = config_of(folder, speculative_config=drafting("ngram"))
    assert not list(refusals.of_modes(config, layers.Qwen))
    assert hasattr(getattr(config, part), field)
    setattr(getattr(config, part), field, value)
    (found,) = refusals.of_modes(config, layers.Qwen)
    assert reason in found


@pytest.mark.parametrize(
    "mixer, reason",
    [(layers.Qwen, "prompts may be cut"), (layers.Olmo, "no such mode for this model")],
)
def test_batch_invariance_is_not_promised_in_vain(mixer, reason, folder, monkeypatch):
    config = config_of(folder)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    (found,) = refusals.of_modes(config, mixer)
    assert reason in found


def test_another_platform(folder, monkeypatch):
    config = config_of(folder)
    monkeypatch.setattr(CudaOnCpu, "_enum", PlatformEnum.ROCM)
    assert list(refusals.of_modes(config, layers.Qwen)) == [
        "the platform is cpu, not CUDA"
    ]


def test_a_layer_of_another_class():
    """Kimi K3's, or another plug-in's."""
    layer = torch.nn.Identity()
    layer.prefix = "layers.0"
    assert list(refusals.of_layers([layer], layers.Kimi)) == [
        "layers.0 is not served, as it is a torch.nn.modules.linear:Identity"
    ]


def test_another_release(monkeypatch, said):
    monkeypatch.setattr("vllm.__version__", "0.37.0")
    monkeypatch.delattr(CudaOnCpu, "update_block_size_for_backend", raising=False)
    plugin.register()
    assert "update_block_size_for_backend" not in vars(CudaOnCpu)
    assert said() == [
        "kernfit leaves the model to vLLM: this is vLLM 0.37.0, and kernfit knows 0.36.0"
    ]


def test_a_package_that_is_not_there(monkeypatch):
    monkeypatch.setenv("KERNFIT_KERNELS", "1")
    with pytest.raises(
        ValueError, match="KERNFIT_KERNELS is '1'; expected kernfit, or a package"
    ):
        plugin.register()


def test_a_package_without_the_models_mixer(tmp_path, monkeypatch):
    saved(tmp_path, "mamba2")
    monkeypatch.setitem(sys.modules, "other.ops", types.ModuleType("other.ops"))
    monkeypatch.setenv("KERNFIT_KERNELS", "other")
    with pytest.raises(ValueError, match="expected a package with ssd_mixer"):
        with idle(tmp_path):
            pass
