"""No call of a deployment falls to a generic variant."""

import json
from unittest import mock

import pytest
from deployment import Failed, deploy
from generating import committed_generics, kernfit
from scripts import TRACKING, conversations, drafts, start_only, two_prompts
from tiny_configs import CONFIGS, PUBLISHED

from kernfit.errors import UserError
from kernfit.templates._declarations import sglang_entries
from kernfit.templates._declarations.model_configs import Delta, Mamba, ShortConv


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    monkeypatch.setenv("KERNFIT_STRICT", "1")


def choosing_only(package):
    """A script that launches none of this package's kernels, as those of published sizes are slow to interpret."""

    def script(rank):
        with mock.patch(
            f"{package}._shared.interpreter.interpreted.interpret"
        ) as launch:
            two_prompts(rank, watched=False)
        rank.report.counts["launches"] = launch.call_count

    return script


def write_package(folder, name, *configs):
    config = folder / "kernels.toml"
    for it in configs:
        (folder / "config.json").write_text(json.dumps(it))
        outcome = kernfit(
            "init", "--model", folder, "--engine", "sglang", "--config", config
        )
        assert outcome.status == 0, outcome.err
    with committed_generics():
        outcome = kernfit("gen", "--config", config)
    assert outcome.status == 0, outcome.err
    (folder / "generated").rename(folder / name)


@pytest.mark.parametrize("model", PUBLISHED)
@pytest.mark.parametrize("options", [{}, {"tp_size": 2}], ids=["whole", "halves"])
def test_the_built_in_package_has_the_published_shapes(model, options):
    script = choosing_only("kernfit.kernels")
    report, *_ = deploy(model, script, PUBLISHED[model], **options)
    assert "on its cache" in report.lines[0] and report.counts["launches"]


def test_strictness_reaches_the_engine():
    with pytest.raises(Failed, match="KERNFIT_STRICT is set"):
        deploy("qwen3_5", two_prompts)


@pytest.mark.parametrize("model", ["qwen3_5", "kimi", "nemotron"])
def test_the_entries_serve_the_published_shapes(model, tmp_path, monkeypatch):
    write_package(tmp_path, "fitted", CONFIGS[model] | PUBLISHED[model])
    monkeypatch.syspath_prepend(tmp_path)
    for store, options in [
        ("its cache", drafts("STANDALONE", drafter="llama")),
        ("SGLang's own pools", {"mamba_ssm_dtype": "bfloat16"}),
    ]:
        script = choosing_only("fitted")
        (report,) = deploy(model, script, PUBLISHED[model], "fitted", **options)
        assert f" on {store}" in report.lines[0] and report.counts["launches"]


def test_a_package_of_ones_own_is_accurate(tmp_path, monkeypatch):
    write_package(tmp_path, "fitted", CONFIGS["nemotron"])
    monkeypatch.syspath_prepend(tmp_path)
    (report,) = deploy(
        "nemotron", conversations, kernels="fitted", **TRACKING, **drafts()
    )
    assert "fitted.ops.ssd_mixer" in report.lines[0]
    report.assert_accurate()
    with pytest.raises(Failed, match="expected a package with gated_delta_mixer"):
        deploy("qwen3_5", start_only, kernels="fitted")


@pytest.mark.parametrize(
    "layer",
    [
        Delta(2, 2, 32, 64, 4, doubled=True),
        Mamba(1, 2, 16, 16, 4, conv_bias=True, normed=False),
        ShortConv(64, 3, bias=False),
    ],
)
def test_there_are_no_entries_for_what_is_left_to_sglang(layer):
    with pytest.raises(UserError, match="leaves this model to SGLang"):
        sglang_entries.entries(layer, "bfloat16")
