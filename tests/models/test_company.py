"""Accelerated models with Liger's kernels, and in TRL's trainers."""

import copy
import importlib

import pytest
import tokenizers
import torch
import transformers
import triton.language as tl
from conftest import GPU, ROOT
from tiny_models import (
    VOCABULARY,
    alone,
    assert_near,
    gradients,
    pair,
    positions_of,
    stock,
    tokens,
)
from tiny_models import called as called

import kernfit

IDS, LENGTHS = tokens(1, 7), [4, 3]
TEXTS = ["w5 w9 w4 w7", "w8 w3", "w6 w12 w20"]


@pytest.fixture
def liger(monkeypatch):
    """Liger also patches the module of each model that it is applied to."""
    pytest.importorskip("liger_kernel")
    if not GPU:  # the interpreter has no libdevice
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x))
    names = "qwen3_5", "qwen3_next", "falcon_h1"
    modules = (f"transformers.models.{it}.modeling_{it}" for it in names)
    scopes = [vars(importlib.import_module(it)) for it in modules]
    copies = [dict(it) for it in scopes]
    yield importlib.import_module("liger_kernel.transformers")
    for scope, before in zip(scopes, copies, strict=True):
        for key, it in before.items():
            if str(getattr(scope[key], "__module__", "")).startswith("liger_kernel"):
                scope[key] = it


def ligers_in(loss):
    """The names of Liger's functions that this was computed by."""
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [it for it, _ in node.next_functions if it and it not in nodes]
    names = {it.name().removesuffix("FunctionBackward") for it in nodes}
    return {it.removeprefix("Liger") for it in names if it.startswith("Liger")}


@pytest.mark.parametrize(
    "name, first, mixer",
    [
        ("qwen3_5", True, "gated_delta_mixer"),
        ("qwen3_5", False, "gated_delta_mixer"),
        ("falcon_h1", False, "ssd_mixer"),
    ],
)
def test_ligers_kernels_around_the_mixer(name, first, mixer, liger, called, caplog):
    slow, fast = stock(name), stock(name)
    labels = IDS.masked_fill(positions_of(LENGTHS) == 0, -100)
    logits = alone(slow, IDS, LENGTHS)
    loss = torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:])
    wanted = {"loss": loss} | gradients(slow, loss)
    options = dict(max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    generated = torch.cat(slow.generate(IDS, **options).logits)

    patch = getattr(liger, f"apply_liger_kernel_to_{name}")
    steps = [kernfit.accelerate, lambda model: patch(model=model)]
    for step in steps if first else reversed(steps):
        step(fast)
    loss = fast.train()(IDS, labels=labels, position_ids=positions_of(LENGTHS)).loss
    assert {"RMSNorm", "SiLUMul", "FusedLinearCrossEntropy"} <= ligers_in(loss)
    assert_near({"loss": loss} | gradients(fast, loss), wanted, 2e-4)
    assert_near(torch.cat(fast.eval().generate(IDS, **options).logits), generated)
    assert called == [mixer, f"{mixer}_backward", mixer, mixer]
    assert "left alone" not in caplog.text


@pytest.mark.parametrize("name", ["qwen3_5", "mamba2"])
def test_the_benchmark_gives_both_sides_liger(name, liger, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    model = stock(name).base_model
    wanted = model(IDS).last_hidden_state
    importlib.import_module("benchmarks.models").apply_liger(model)
    for change in (kernfit.accelerate, kernfit.restore):
        got = change(model)(IDS, use_cache=False).last_hidden_state
        assert "RMSNorm" in ligers_in(got)
        assert_near(got, wanted)


@pytest.fixture
def one_step(tmp_path, monkeypatch):
    """A function that gives what a step of plain SGD in a trainer changes, and its loss."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    words = {f"w{it}": it for it in range(VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w1"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="w0", eos_token="w2"
    )
    common = dict(max_steps=1, optim="sgd", learning_rate=1.0, max_grad_norm=0)
    common |= dict(per_device_train_batch_size=3, pad_to_multiple_of=None, max_length=8)
    common |= dict(use_cpu=not GPU, bf16=False, report_to=[], save_strategy="no")

    def run(kind, model, columns, models=None, **settings):
        before = copy.deepcopy(dict(model.named_parameters()))
        trainer = getattr(trl, f"{kind}Trainer")(
            model,
            args=getattr(trl, f"{kind}Config")(str(tmp_path), **common, **settings),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=tokenizer,
            **models or {},
        )
        loss = torch.tensor(trainer.train().training_loss)
        steps = [(it - before[key]).flatten() for key, it in model.named_parameters()]
        return {"loss": loss, "step": torch.cat(steps)}

    return run


@pytest.mark.parametrize(
    "name, settings, operation",
    [
        ("qwen3_5", dict(packing=True, use_liger_kernel=True), "gated_delta_mixer"),
        ("nemotron_h", dict(padding_free=True), "ssd_mixer"),
        ("mamba", dict(packing=True), "selective_scan"),
    ],
)
def test_packed_finetuning_is_the_stock_models_on_padded_rows(
    name, settings, operation, one_step, liger, called
):
    slow, fast = pair(name)
    wanted = one_step("SFT", slow, {"text": TEXTS})
    assert_near(one_step("SFT", fast, {"text": TEXTS}, **settings), wanted, 2e-4)
    assert f"{operation}_backward" in called


def test_preference_tuning(one_step, called):
    columns = dict(prompt=["w5 w9", "w8"], chosen=[" w4", " w3 w6"])
    columns["rejected"] = [" w7 w7 w11", " w10"]
    found = []
    for model in pair("lfm2"):
        reference = copy.deepcopy(model)
        reference.lm_head.weight.data *= 0.5
        found.append(one_step("DPO", model, columns, dict(ref_model=reference)))
    assert_near(found[1], found[0], 2e-4)
    assert "causal_conv1d_backward" in called
