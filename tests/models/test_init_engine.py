"""`kernfit init --model --engine`. The engines' own tests hold these entries to their calls."""

import json
import tomllib

import pytest
from generating import kernfit

from kernfit.config.reader import load_config

pytestmark = pytest.mark.host
QWEN = {"model_type": "qwen3_5", "text_config": {"dtype": "bfloat16"}}


@pytest.fixture
def init(tmp_path):
    def run(values, options):
        (tmp_path / "config.json").write_text(json.dumps(values))
        return kernfit(
            "init",
            "--config",
            tmp_path / "kernels.toml",
            "--model",
            tmp_path,
            *options.split(),
        )

    return run


def written(folder, family, *keys):
    assert not load_config(folder / "kernels.toml").warnings
    entries = tomllib.loads((folder / "kernels.toml").read_text())
    return [tuple(it[key] for key in keys) for it in entries[family]]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_each_number_of_ranks_gets_its_share_of_the_heads(engine, init, tmp_path):
    assert "set KERNFIT_KERNELS" in init(QWEN, f"--engine {engine}").out
    for added in (2, 0):
        assert (
            f"{added} entries added"
            in init(QWEN, f"--engine {engine} --tensor-parallel 4").out
        )
    assert written(tmp_path, "gated_delta_mixer", "name", "H", "HV") == [
        (f"qwen3_5_{engine}_cache", 16, 32),
        (f"qwen3_5_{engine}_pools", 16, 32),
        (f"qwen3_5_{engine}_tp4_cache", 4, 8),
        (f"qwen3_5_{engine}_tp4_pools", 4, 8),
    ]


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_vllm_shards_the_norm_with_the_groups_and_runs_in_bf16(dtype, init, tmp_path):
    assert (
        init(
            {"model_type": "nemotron_h", "dtype": dtype},
            "--engine vLLM --tensor-parallel 2",
        ).status
        == 0
    )
    found = written(tmp_path, "ssd_mixer", "H", "norm_groups", "HV", "dtype")
    assert found == [(4, 4, 64, "bfloat16")] * 2


@pytest.mark.parametrize(
    "values, options, message",
    [
        (QWEN, "--engine tgi", "--engine: "),
        (
            QWEN,
            "--tensor-parallel 2",
            "--tensor-parallel is given; expected --engine too",
        ),
        (QWEN, "--engine vllm --tensor-parallel 0", "--tensor-parallel"),
        (
            QWEN,
            "--engine sglang --tensor-parallel 32",
            "--tensor-parallel is 32; expected a divisor of the layer's key heads, which are 16",
        ),
        (
            {"model_type": "granitemoehybrid"},
            "--engine vllm --tensor-parallel 2",
            "A norm that spans ranks is left to the engine",
        ),
        (QWEN, "--engine vllm --dtype fp16", "leaves a model in float16 to vLLM"),
        (
            QWEN | {"dtype": "float16"},
            "--engine vllm",
            "text_config.dtype and dtype differ; --dtype says",
        ),
        ({"model_type": "glm5_next"}, "--engine sglang", "leaves this model to SGLang"),
        ({"model_type": "lfm2"}, "--engine vllm", "kernfit leaves this model to vLLM"),
        ({"model_type": "falcon_h1"}, "--engine vllm", "layers that have a norm"),
    ],
)
def test_what_is_not_served_gets_a_message_and_no_config(
    values, options, message, init, tmp_path
):
    outcome = init(values, options)
    assert outcome.status == 2 and message in outcome.err
    assert not (tmp_path / "kernels.toml").exists()


def test_an_engine_needs_a_model(tmp_path):
    outcome = kernfit("init", "--config", tmp_path / "kernels.toml", "--engine", "vllm")
    assert (
        outcome.status == 2 and "--engine is given; expected --model too" in outcome.err
    )
