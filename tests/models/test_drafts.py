"""Speculative decoding, and whatever else uses a cache whose drafts were verified."""

import copy
import pickle
from itertools import pairwise

import pytest
import safetensors.torch
import torch
import transformers
from tiny_models import (
    ROLLS_BACK,
    VOCABULARY,
    assert_near,
    pair,
    recurrent_layer,
    stock,
    tensor,
    tokens,
)
from tiny_models import called as called

import kernfit
from kernfit.kernels._shared.dispatch.dispatcher import Dispatcher

pytestmark = pytest.mark.skipif(
    not ROLLS_BACK,
    reason="this release of transformers cannot roll a recurrent state back",
)
MIXERS = {"gated_delta_mixer", "ssd_mixer"}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def conversions(monkeypatch):
    """The slow calls between plain states and a serving cache."""
    names, cls = [], type(kernfit.ops.ssd_cache(1, 1, 1, 1, 1))

    def noting(method):
        return lambda *given: names.append(method.__name__) or method(*given)

    for it in (cls.read, cls.write):
        monkeypatch.setattr(cls, it.__name__, noting(it))
    return names


def contents(cache):
    layer = cache.layers[0]
    held = {"conv": layer.conv_states[0], "state": layer.recurrent_states[0]}
    held |= dict(enumerate(layer.recurrent_states_history[0]))
    return held | {"count": layer.cumulative_length_linear}


def assert_speculates_alike(models, called, conversions, **options):
    """Of only two tokens some drafts are right, and without repeats some are wrong."""
    options |= dict(suppress_tokens=[0, 1, *range(4, VOCABULARY)], max_new_tokens=16)
    options |= dict(return_dict_in_generate=True, output_logits=True)
    options |= dict(no_repeat_ngram_size=6)
    prompt, (slow, fast), calls = 2 + tokens(1, 6) % 2, models, []
    wanted = slow.generate(prompt, **options)

    def note(*_):
        calls.append((called.copy(), conversions.copy()))

    def start(layer, arguments, keywords):
        called.clear()
        cache = keywords["cache"].layers[0]
        x = keywords.get("hidden_states", *arguments[:1])
        spans.append((int(cache.cumulative_length_linear), x.shape[1]))

    spans, layer = [], recurrent_layer(fast)
    layer.register_forward_pre_hook(start, with_kwargs=True)
    layer.register_forward_hook(note)
    got = fast.generate(prompt, **options)
    assert torch.equal(got.sequences, wanted.sequences)
    assert_near(torch.cat(got.logits), torch.cat(wanted.logits))
    assert_near(contents(got.cache), contents(wanted.cache))

    for operations, converted in calls[1:]:  # the first holds the prompt
        assert len(operations) == 1 and operations[0] in MIXERS
        assert converted == ["write"]
    fates = [(b - a - 1, a + n - b) for (a, n), (b, _) in pairwise(spans[1:])]
    accepted, rejected = map(sum, zip(*fates, strict=True))
    assert accepted and rejected


@pytest.mark.parametrize("name", ["olmo_hybrid", "kimi_linear", "falcon_h1"])
def test_prompt_lookup(name, called, conversions):
    assert_speculates_alike(pair(name), called, conversions, prompt_lookup_num_tokens=3)


def assistant():
    model = stock("nemotron_h")
    model.generation_config.update(
        num_assistant_tokens=2, assistant_confidence_threshold=0
    )
    return model


def test_an_assistant(called, conversions):
    models = pair("qwen3_next")
    assert_speculates_alike(models, called, conversions, assistant_model=assistant())


def test_multi_token_prediction(called, conversions, tmp_path):
    from transformers.modeling_layers import MtpModel

    models = pair("qwen3_5", num_mtp_layers=2, mtp_layer_types=["full_attention"] * 2)
    heads = MtpModel(models[0], 2).layers.state_dict()
    weights = {f"mtp.layers.{k.replace('mtp_block.', '')}": v for k, v in heads.items()}
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    for model in models:
        model.config.name_or_path, model.config.dtype = str(tmp_path), torch.float32
    assert_speculates_alike(models, called, conversions, use_mtp=True)


class Session:
    """A model and its cache, which records from the prompt's end on."""

    def __init__(self, model, rows=1):
        self.model, self.rows, self.logits = model, rows, []
        self.cache = transformers.DynamicCache(config=model.config)
        self.run(2)
        self.cache.activate_past_recording(recurrent_states_to_keep=9)

    def run(self, length, crop=None):
        ids = tokens(self.rows, length, seed=len(self.logits))
        self.logits.append(self.model(ids, cache=self.cache, use_cache=True).logits)
        if crop is not None:
            self.cache.crop(-crop)

    def outcome(self):
        return contents(self.cache) | {"logits": torch.cat(self.logits, 1)}


def assert_alike(name, use, rows=1):
    outcomes = []
    for model in pair(name):
        use(session := Session(model, rows))
        outcomes.append(session.outcome())
    assert_near(outcomes[1], outcomes[0])
    assert type(session.cache.layers[0]).__reduce_ex__ is object.__reduce_ex__


def test_seven_drafts_are_one_call_in_any_number_of_rows(called, conversions):
    def use(it):
        for length, crop in ((8, 0), (1, 0), (8, 7), (8, None)):
            it.run(length, crop)

    assert_alike("mamba2", use, rows=2)
    assert called == ["ssd_mixer"] * 5 and conversions.count("write") == 1


def cropped_past_the_drafts(it):
    it.cache.crop(-3)
    it.run(8, crop=8)
    it.run(2)


def cropped_over_several_calls(it):
    it.run(1)
    it.run(1, crop=3)


def given_more_drafts(it):
    it.cache.crop(-1)
    it.run(9, crop=8)
    it.run(2, crop=1)


def copied(it):
    original, it.cache = it.cache, copy.deepcopy(it.cache)
    original.reset()
    it.cache.crop(-1)


def pickled(it):
    data = pickle.dumps(it.cache)
    assert b"kernfit." not in data
    it.cache = pickle.loads(data)


def reordered(it):
    it.cache.crop(-1)
    it.cache.reorder_cache(tensor([1, 0]))
    it.run(2)


def reset(it):
    it.cache.crop(-1)
    it.cache.reset()
    it.run(2)


def restored(it):
    it.cache.crop(-2)
    kernfit.restore(it.model)
    it.run(2)


def no_longer_recording(it):
    it.cache.crop(-1)
    it.cache.layers[0].record_past = False
    it.run(1)


def hooked(it):
    it.cache.crop(-1)
    it.model.backbone.layers[0].mixer.norm.register_forward_hook(lambda *a: 2 * a[2])
    it.run(2)


def differentiated(it):
    it.cache.crop(-1)
    with torch.enable_grad():
        it.run(2)
    assert it.logits[-1].requires_grad


def compiled(it):
    it.cache.crop(-1)
    if hasattr(type(it.model.backbone), "_kernfit_stock"):
        torch.compiler.reset()
        it.model = torch.compile(it.model, fullgraph=True, backend="eager")
    it.run(2, crop=1)


@pytest.mark.parametrize(
    "then",
    [
        *(cropped_past_the_drafts, cropped_over_several_calls, given_more_drafts),
        *(copied, pickled, reordered, reset, restored, no_longer_recording),
        *(hooked, differentiated, compiled),
    ],
)
def test_a_cache_has_the_right_states_after_a_verify(then):
    def use(it):
        it.run(3)
        then(it)

    assert_alike("mamba2", use, rows=1 + (then is reordered))


def test_a_strict_package_without_an_entry_for_caches(called, monkeypatch):
    refuse = Dispatcher._refuse_if_strict
    monkeypatch.setenv("KERNFIT_STRICT", "1")
    monkeypatch.setattr(
        Dispatcher,
        "_refuse_if_strict",
        lambda self, call: call.facts.get("cached") and refuse(self, call),
    )
    assert_alike("mamba2", lambda it: [it.run(2, crop) for crop in (1, None)])
    separate = ["causal_conv1d", "ssd", "ssd", "gated_rms_norm"]
    assert called == ["ssd_mixer"] * 2 + separate * 2


def test_an_accelerated_assistant_converts_its_states_only_once(conversions):
    main, options = stock("qwen3_5"), dict(max_new_tokens=5)
    wanted = main.generate(tokens(1, 3), **options)
    fast = kernfit.accelerate(assistant())
    got = main.generate(tokens(1, 3), assistant_model=fast, **options)
    assert torch.equal(got, wanted) and conversions.count("write") == 1
