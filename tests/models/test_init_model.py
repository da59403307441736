"""`kernfit init --model`."""

import itertools
import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import transformers
from conftest import DEVICE, ROOT
from generating import kernfit, python
from tiny_models import (
    EVERY,
    ROLLS_BACK,
    assert_near,
    config_of,
    new_cache,
    stock,
    tokens,
)

from kernfit import accelerate
from kernfit.config.appending import nested
from kernfit.config.entries import Entry
from kernfit.config.reader import load_config
from kernfit.emit.copies import model_files
from kernfit.errors import UserError
from kernfit.harness.loading import load_package
from kernfit.kernels._shared.dispatch.dispatcher import Dispatcher
from kernfit.templates._declarations import model_configs, model_entries
from kernfit.templates._models.architectures import ARCHITECTURES
from kernfit.templates._shared.assumptions import broken

CONFIG = Path("kernels.toml")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def initialized(values, *options):
    Path("config.json").write_text(json.dumps(values))
    return kernfit("init", "--model", ".", *options)


def use_in_every_way(model):
    for batch, length in ((1, 1), (2, 5)):
        ids = tokens(batch, length)
        mask = torch.ones_like(ids).tril(length - 2) if length > 1 else None
        for cache in (True, False):
            model.train()(ids, labels=ids, use_cache=cache).loss.backward()
        model(ids, labels=ids, attention_mask=mask, use_cache=False).loss.backward()
        for mode in (torch.no_grad, torch.enable_grad):
            with mode():
                cache = new_cache(model)
                model.eval()(ids, attention_mask=mask, use_cache=True, **cache)
                model(ids[:, :1], use_cache=True, **cache)
                model(ids, use_cache=True, **cache)
    with torch.no_grad():  # a step of which one row is padding
        mask = torch.ones_like(ids[:, :2]).tril()
        model(ids[:, :1], use_cache=True, **(cache := new_cache(model)))
        model(ids[:, :1], attention_mask=mask, use_cache=True, **cache)
    model.train()(ids, labels=ids, attention_mask=ids > 9).loss.backward()
    model(ids[:1], labels=ids[:1], position_ids=ids[:1] % 2).loss.backward()
    labels = torch.tensor([[0, 0, 1, 1, 1]], device=DEVICE).int()
    offsets = torch.tensor([0, 2, 5], device=DEVICE).int()
    for bounds in ({"seq_idx": labels}, {"seq_idx": labels, "cu_seq_lens_q": offsets}):
        model.train()(ids[:1], labels=ids[:1], **bounds).loss.backward()


@torch.no_grad()
def verify_drafts(model):
    (cache,) = new_cache(model).values()
    model.eval()(tokens(1, 2), use_cache=True, cache=cache)
    cache.activate_past_recording(recurrent_states_to_keep=7)
    for length in (8, 1):
        model(tokens(1, length), use_cache=True, cache=cache)
        cache.crop(1 - length)


def unserved(model, config, monkeypatch, drafts=True):
    """The calls that no specialized variant of the config takes. No kernel runs."""
    variants, missed = {it.name: them for it, them in config.variants.items()}, []

    def noting(self, tensors, options, found=None):
        call = self.inspect(self.readable(tensors), options)
        faults = [
            list(broken(it.assumptions, call.facts)) for it in variants[self.name]
        ]
        if all(faults[:-1]):
            missed.append((self.name, faults[:-1]))
        zeros = tensors[0].new_zeros
        return [
            it and zeros(it.shape, dtype=it.dtype) for it in call.results
        ], call.facts

    monkeypatch.setattr(Dispatcher, "__call__", noting)
    use_in_every_way(accelerate(model))
    if drafts and ROLLS_BACK and model.config.model_type != "minimax":
        verify_drafts(model)
    for it in model.modules():
        if isinstance(it, torch.nn.Conv1d):
            it.register_forward_hook(lambda *_: None)
    ids = tokens(2, 5)
    for mask in (None, ids > 9):
        model(ids, labels=ids, attention_mask=mask).loss.backward()
    return missed


ODD = dict(linear_key_head_dim=5, linear_value_head_dim=6, linear_conv_kernel_dim=3)
EVEN = dict(num_heads=8, head_dim=8)


@pytest.mark.parametrize(
    "name, changes",
    [*((it, {}) for it in EVERY), ("qwen3_next", ODD), ("mamba2", EVEN)],
)
def test_no_call_of_the_model_is_left_to_a_generic_variant(name, changes, monkeypatch):
    config_of(name, dtype="bfloat16", **changes).save_pretrained("model")
    assert kernfit("init", "--model", "model", "--drafts").status == 0
    config = load_config(CONFIG)
    assert not config.warnings
    kind = model_configs.model_type(config_of(name).to_dict())
    module = ARCHITECTURES[kind].form.partition(".")[0]
    assert f"_models/{module}.py" in model_files(config)
    assert unserved(stock(name, **changes).bfloat16(), config, monkeypatch) == []


HEADS_OF_128 = dict(linear_key_head_dim=128, linear_value_head_dim=128)
OLMO = dict(linear_key_head_dim=96, linear_value_head_dim=192)


@pytest.mark.parametrize(
    "name, changes",
    [
        ("qwen3_5", HEADS_OF_128),
        ("qwen3_next", HEADS_OF_128),
        ("kimi_linear", dict(linear_head_dim=128)),
        ("olmo_hybrid", OLMO),
        ("lfm2", dict(hidden_size=256, conv_bias=False)),
        ("mamba", dict(hidden_size=256, state_size=16)),
        ("mamba2", dict(hidden_size=256, num_heads=8, head_dim=64, state_size=128)),
    ],
)
def test_the_built_in_mixers_are_cut_for_published_heads(name, changes, monkeypatch):
    model = stock(name, **changes).bfloat16()
    drafts = name not in ("olmo_hybrid", "mamba2")
    missed = unserved(model, load_config(ROOT / "kernels.toml"), monkeypatch, drafts)
    only = {"lfm2": "causal_conv1d", "mamba": "selective_scan"}.get(name, "mixer")
    assert not [it for it in missed if only in it[0]]


def test_the_generated_package_runs_the_model_strictly(monkeypatch):
    config_of("lfm2").save_pretrained("model")
    assert kernfit("init", "--model", "model/config.json").status == 0
    assert kernfit("gen").status == 0
    folders = {it.name for it in Path("generated").glob("[!_]*/")}
    assert folders == {"causal_conv1d", "causal_conv1d_backward", "compat"}

    monkeypatch.setenv("KERNFIT_STRICT", "1")
    package = sys.modules[load_package(Path("generated")).name]
    model = package.accelerate(stock("lfm2"))
    assert_near(model(tokens(2, 7)).logits, stock("lfm2")(tokens(2, 7)).logits)
    use_in_every_way(model)
    with pytest.raises(
        ValueError, match="Mamba2Mixer .this package lacks its families"
    ):
        package.accelerate(stock("mamba2"))


@pytest.mark.parametrize("name", EVERY)
def test_a_key_that_is_left_out_has_transformers_default(name):
    cls = getattr(transformers, EVERY[name][0])
    # Zamba2's default heads are wider than the kernels', and than any published one's.
    given = {"n_mamba_heads": 80} if name == "zamba2" else {}
    full = cls(**given).to_dict()
    full.pop("layer_types", None)
    bare = model_configs.read({"model_type": cls.model_type} | given)
    assert bare[0] == model_configs.read(full)[0]


def test_configs_as_their_makers_publish_them():
    def layer(**values):
        return model_configs.read(values)

    text = {
        "model_type": "qwen3_5_text",
        "linear_num_value_heads": 48,
        "dtype": "bfloat16",
    }
    assert layer(model_type="qwen3_5", text_config=text) == (
        model_configs.Delta(16, 48, 128, 128, 4),
        {"text_config.dtype": "bfloat16"},
    )
    own = {"head_dim": 64, "num_heads": 8, "short_conv_kernel_size": 3}
    assert layer(
        model_type="kimi_linear", linear_attn_config=own, torch_dtype="float16"
    ) == (
        model_configs.Delta(8, 8, 64, 64, 3, per_channel=True, gate="sigmoid"),
        {"torch_dtype": "float16"},
    )
    nemotron = dict(mamba_n_groups=4, mamba_d_conv=2, hybrid_override_pattern="M-*")
    assert layer(model_type="nemotron_h", **nemotron)[0] == model_configs.Mamba(
        4, 128, 128, 64, 2, True
    )
    assert layer(d_model=768, ssm_cfg={"layer": "Mamba2"})[0] == model_configs.Mamba(
        1, 24, 128, 64, 4, True
    )
    assert layer(d_model=768, ssm_cfg={})[0] == model_configs.Mamba1(1536, 16, 4, True)
    falcon = dict(hidden_size=4096, expand=16, intermediate_size=8192)
    assert layer(model_type="falcon_mamba", **falcon)[0].channels == 8192
    inkling = layer(model_type="inkling_mm_model", text_config={"sconv_kernel_size": 3})
    assert inkling[0] == model_configs.ResidualConv((1024, 2048, 6144), 3)
    assert layer(model_type="lfm3_vl", text_config={"model_type": "lfm3"})[0].W == 7
    codec = layer(model_type="liquid_codec", decoder_config={"conv_L_cache": 5})
    assert codec[0] == model_configs.ShortConv(512, 5, False)


def test_a_state_spaces_checkpoint_gets_the_entries_of_its_conversion():
    assert initialized({"d_model": 768, "n_layer": 24, "ssm_cfg": {}}).status == 0
    assert tomllib.loads(CONFIG.read_text())["selective_scan"][0]["channels"] == 1536
    converted = {"model_type": "mamba", "hidden_size": 768, "ssm_cfg": {}}
    assert "0 entries added, 4 there" in initialized(converted).out


def test_an_existing_config_is_extended_once():
    CONFIG.write_text("# mine\n[[mul_sum]]\ncols = 8\n")
    lfm2 = {"model_type": "lfm2", "dtype": "float32"}
    assert "2 entries added" in initialized(lfm2, "--dtype", "bf16").out
    text = CONFIG.read_text()
    assert text.startswith("# mine\n[[mul_sum]]\ncols = 8\n")
    assert {it["dtype"] for it in tomllib.loads(text)["causal_conv1d"]} == {"bfloat16"}
    assert "0 entries added, 2 there" in initialized(lfm2, "--dtype", "bf16").out
    assert CONFIG.read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_json_as_an_editor_saves_it(encoding):
    text = '{\r\n"model_type": "mamba2", "time_step_limit": [0.0, Infinity]}'
    Path("config.json").write_text(text, encoding)
    assert kernfit("init", "--model", ".").status == 0
    assert tomllib.loads(CONFIG.read_text())["ssd_mixer"][0]["HV"] == 128


@pytest.mark.parametrize(
    "values, message",
    [
        ({"model_type": "llama"}, "a 'llama' model has no layer that kernfit knows"),
        (
            {"model_type": "granitemoehybrid", "layer_types": ["attention"]},
            "this granitemoehybrid model has no recurrent layer",
        ),
        ({"d_model": 768}, "there is no model_type"),
        ({"d_model": 768, "ssm_cfg": {"layer": "S4"}}, "is 'S4'; expected 'Mamba1' or"),
        (
            {"model_type": "zamba", "n_mamba_heads": 3},
            "n_mamba_heads is 3; expected a divisor of the 7424 channels",
        ),
        (
            {"model_type": "recurrent_gemma", "block_types": ["attention"]},
            "this recurrent_gemma model has no recurrent layer",
        ),
        ({"model_type": "mamba2", "num_heads": None}, "num_heads is None; expected a"),
        ([], "holds []; expected an object"),
        ({"model_type": "mamba2", "head_dim": "64"}, "head_dim is '64'; expected a"),
        (
            {"model_type": "mamba2", "conv_kernel": 16},
            "conv_kernel is 16; expected a whole number from 2 to 8",
        ),
        (
            {"model_type": "qwen3_5", "text_config": {"linear_key_head_dim": 512}},
            "text_config.linear_key_head_dim is 512; expected a whole number from 1 to 256",
        ),
        (
            {"model_type": "olmo_hybrid", "hidden_size": 8},
            "the default of linear_key_head_dim is 0; expected",
        ),
        (
            {"model_type": "mamba2", "num_heads": 12},
            "num_heads is 12; expected a multiple of the default of n_groups, which is 8",
        ),
        (
            {"model_type": "qwen3_next", "linear_num_value_heads": 16 * 257},
            "which is 16, and at most 256 times that",
        ),
        (
            {"model_type": "lfm2", "torch_dtype": "int8"},
            "torch_dtype is 'int8'; expected bfloat16, float16, float32 or auto",
        ),
    ],
)
def test_a_model_that_is_not_ours_gets_a_message_and_no_config(values, message):
    outcome = initialized(values)
    assert outcome.status == 2 and message in outcome.err
    assert [it.name for it in Path().iterdir()] == ["config.json"]


@pytest.mark.parametrize("name", EVERY)
def test_a_size_that_is_refused_is_named_by_its_key(name, monkeypatch):
    """Whatever the reader lets through, the families take."""
    values, asked = config_of(name).to_dict(), set()
    first = model_configs.Keys.first

    def noting(self, names, default):
        asked.update(names.split())
        return first(self, names, default)

    with monkeypatch.context() as patch:
        patch.setattr(model_configs.Keys, "first", noting)
        model_configs.read(values)
    sources = {it.name: it for it in load_config(ROOT / "kernels.toml").sources}
    sizes = [it for it in asked if type(values.get(it)) is int]
    assert sizes
    for key, size in itertools.product(sizes, (0, 1, 9, 257, 513, 2**70)):
        try:
            layer, _ = model_configs.read(values | {key: size})
        except UserError as problem:
            assert re.search(
                rf"{key}( is|, which is) {size}\b|^the default", str(problem)
            )
            continue
        for family, keys, _ in model_entries.entries(layer, "bfloat16")[:1]:
            table = nested({tuple(k.split(".")): it for k, it in keys.items()})
            assert list(Entry(sources[family], table, key).variants())


def test_null_and_whole_floats_mean_what_they_do_to_transformers():
    def layer(name, **values):
        return model_configs.read({"model_type": name, **values})[0]

    assert layer("olmo_hybrid", linear_key_head_dim=None).K == 96
    falcon = layer("falcon_h1", mamba_norm_before_gate=None, mamba_d_head="auto")
    assert falcon.gate_first and falcon.P == 8
    assert repr(layer("mamba2", num_heads=80.0).heads) == "80"


@pytest.mark.parametrize(
    "text, cause", [("\n", "the file is empty"), ('// mine\n{"a": 1}', "'// mine'")]
)
def test_what_is_not_json_is_pointed_out(text, cause):
    Path("config.json").write_text(text)
    outcome = kernfit("init", "--model", ".")
    assert outcome.status == 2 and cause in outcome.err


def dtypes_written():
    entries = tomllib.loads(CONFIG.read_text())["gated_delta_mixer"]
    return {it.get("dtype") for it in entries}


def test_auto_is_any_dtype():
    assert initialized({"model_type": "qwen3_next", "torch_dtype": "auto"}).status == 0
    assert dtypes_written() == {None}


def test_an_outer_dtype_that_differs_from_the_text_models():
    vision = dict(
        depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=8
    )
    text = config_of("qwen3_5").to_dict()
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(
        "model"
    )
    values = json.loads(Path("model/config.json").read_text()) | {"dtype": "float32"}
    values["text_config"]["dtype"] = "bfloat16"
    Path("model/config.json").write_text(json.dumps(values))
    loaded = [
        {
            it.dtype
            for it in cls.from_pretrained("model", use_kernels=False).parameters()
        }
        for cls in (
            transformers.AutoModelForCausalLM,
            transformers.AutoModelForImageTextToText,
        )
    ]
    assert loaded == [{torch.bfloat16}, {torch.float32}]

    outcome = kernfit("init", "--model", "model")
    assert "AutoModelForCausalLM loads this model in bfloat16" in outcome.err
    assert dtypes_written() == {"bfloat16", "float32"}
    CONFIG.unlink()
    assert not kernfit("init", "--model", "model", "--dtype", "bf16").err
    assert dtypes_written() == {"bfloat16"}


def test_a_name_is_looked_up_on_the_hub(monkeypatch):
    def download(name, file, revision):
        if (name, file, revision) != ("maker/model", "config.json", "v2"):
            raise OSError("404 Client Error.\nRepository Not Found")
        return "fetched.json"

    Path("fetched.json").write_text('{"model_type": "lfm2"}')
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    outcome = kernfit("init", "--model", "maker/modle")
    assert outcome.status == 2 and not CONFIG.exists()
    assert "no folder here, and Hugging Face gave no config.json: 404" in outcome.err
    assert kernfit("init", "--model", "maker/model", "--revision", "v2").status == 0
    outcome = kernfit("init", "--model", "fetched.json", "--revision", "v2")
    assert outcome.status == 2 and "expected a name on Hugging Face" in outcome.err


def test_remote_code_is_read_like_a_known_architecture():
    values = {"model_type": "mine", "num_heads": 16}
    assert "--like names one" in initialized(values).err
    assert initialized(values, "--like", "mamba2").status == 0
    assert tomllib.loads(CONFIG.read_text())["ssd_mixer"][0]["HV"] == 16


def test_neither_torch_nor_transformers_is_imported():
    Path("config.json").write_text('{"model_type": "qwen3_next"}')
    script = "import sys, kernfit.cli as c; c.init(model='.'); print(*sys.modules)"
    assert not {"torch", "triton", "transformers"} & set(python("-c", script).split())
