"""The layers that no mixer holds: lightning attention, Mamba-1, the RG-LRU, Inkling's.

Several of the stock models cannot continue a cache, so the right result is that of one call.
"""

import copy
import pickle

import accelerate
import peft
import pytest
import torch
import transformers
from conftest import DEVICE
from tiny_models import (
    RELEASE,
    ROLLS_BACK,
    UNFUSED,
    alone,
    assert_near,
    cache_contents,
    gradients,
    new_cache,
    pair,
    positions_of,
    recurrent_layer,
    stock,
    tensor,
    tokens,
)
from tiny_models import called as called

import kernfit
from kernfit.kernels._models import calls

each = pytest.mark.parametrize("name", UNFUSED)
# One for each way to compute a layer, or to hand it its bounds and its cache.
kinds = pytest.mark.parametrize(
    "name", [it for it in UNFUSED if it not in ("falcon_mamba", "zamba")]
)
rolls_back = pytest.mark.skipif(not ROLLS_BACK, reason="an early release")
IDS, LENGTHS = tokens(1, 7), [5, 2]
PACKED = dict(position_ids=positions_of(LENGTHS))
EXPERTS_COMPILE = {"minimax": dict(experts_implementation="batched_mm")}
OPERATIONS = {
    "minimax": {"gated_attention", "gated_rms_norm"},
    "inkling": {"causal_conv1d"},
}


def whole(model, ids=IDS):
    return model(ids, use_cache=False).logits


def in_calls(model, ids, sizes, cache, mask=None):
    found, stop = [], 0
    for part in ids.split(sizes, 1):
        stop += part.shape[1]
        so_far = None if mask is None else mask[:, :stop]
        found.append(model(part, attention_mask=so_far, use_cache=True, **cache).logits)
    return torch.cat(found, 1)


def assert_trains_alike(fast, got, slow, wanted):
    assert_near(got, wanted)
    wanted = gradients(slow, wanted.sin().sum())
    assert_near(gradients(fast, got.sin().sum()), wanted, 2e-4)


@each
def test_logits_and_gradients(name, called, caplog):
    (slow, fast), ids = pair(name), tokens(2, 9)
    got = whole(fast.train(), ids)
    assert set(called) == OPERATIONS.get(name, {"causal_conv1d", "selective_scan"})
    assert "left alone" not in caplog.text
    assert_trains_alike(fast, got, slow, whole(slow.train(), ids))


@each
@torch.no_grad()
def test_a_cache_is_continued_by_steps_and_by_several_tokens(name):
    slow, fast = pair(name)
    assert_near(in_calls(fast, IDS, [2, 1, 3, 1], new_cache(fast)), whole(slow))


@pytest.mark.parametrize("name", ["inkling", "mamba", "jamba", "zamba"])
@torch.no_grad()
def test_either_model_continues_the_others_cache(name):
    models = pair(name)
    caches = [new_cache(it) for it in models]
    for model, cache in zip(models, caches, strict=True):
        in_calls(model, IDS[:, :6], [5, 1], cache)
    assert_near(cache_contents(caches[1]), cache_contents(caches[0]))
    for model, cache in zip(models, reversed(caches), strict=True):
        assert_near(in_calls(model, IDS[:, 6:], 1, cache), whole(models[0])[:, 6:])


@pytest.mark.parametrize("name", ["minimax", "recurrent_gemma"])
@torch.no_grad()
def test_a_cache_without_the_stock_models_states_is_refused(name):
    slow, fast = pair(name)
    cache = new_cache(slow)
    in_calls(slow, IDS, 7, cache)
    with pytest.raises(ValueError, match="was filled by the stock model"):
        in_calls(fast, IDS[:, :1], 1, cache)


@each
def test_gradients_flow_through_a_padded_cache(name):
    (slow, fast), ids = pair(name), tokens(2, 6)
    # Inkling's attention measures distances in columns, so its padding is at the ends.
    gapped = [1, 1, 1, 1, 0, 0] if name == "inkling" else [1, 1, 0, 0, 1, 1]
    real = tensor([gapped, [0, 0, 1, 1, 1, 1]]).bool()
    got = in_calls(fast, ids, [2, 3, 1], new_cache(fast), real)[real]
    wanted = whole(slow, ids[real].view(2, -1)).flatten(0, 1)
    assert_trains_alike(fast, got, slow, wanted)


@each
@torch.no_grad()
def test_beams_from_left_padding(name):
    (slow, fast), ids = pair(name), tokens(2, 4)
    real = tensor([[0, 0, 1, 1], [1] * 4]).bool()
    options = dict(max_new_tokens=3, num_beams=2, do_sample=False)
    options |= dict(output_logits=True, return_dict_in_generate=True)
    got = fast.generate(ids * real, attention_mask=real.long(), **options)
    for row, logits in enumerate(torch.stack(got.logits).chunk(2, 1)):
        wanted = slow.generate(ids[row, real[row]][None], use_cache=False, **options)
        assert_near(logits, torch.stack(wanted.logits))


@each
def test_a_packed_batch_trains_with_checkpoints(name):
    slow, fast = pair(name)
    fast.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert_trains_alike(
        fast, fast(IDS, **PACKED).logits, slow, alone(slow, IDS, LENGTHS)
    )


@pytest.mark.parametrize("name", ["inkling", "mamba"])
@torch.no_grad()
def test_bounds_pass_through_subclasses_of_the_decoder_layers(name):
    """As `fully_shard` makes them."""
    model = stock(name)
    wanted = alone(model, IDS, LENGTHS)
    for it in model.base_model.layers:
        it.__class__ = type("Sharded", (type(it),), {})
    assert_near(kernfit.accelerate(model)(IDS, **PACKED).logits, wanted)


@kinds
@torch.no_grad()
def test_padded_rows_packed_by_labels_or_offsets(name):
    (slow, fast), ids = pair(name), tokens(2, 4)
    real = tensor([[1, 1, 1, 0], [0, 1, 1, 1]]).bool()
    wanted = alone(slow, ids[real][None], [2, 1, 1, 2])
    for given in (
        dict(seq_idx=tensor([[0, 0, 1, 1], [0, 0, 1, 1]])),
        dict(cu_seq_lens_q=tensor([0, 2, 3, 4, 6]).int()),
    ):
        assert_near(fast(ids, attention_mask=real, **given).logits[real][None], wanted)


@kinds
@torch.no_grad()
def test_a_cache_is_refused_next_to_a_packed_batch_until_it_is_reset(name):
    slow, fast = pair(name)
    cache = new_cache(fast)
    got = fast(IDS, use_cache=True, **PACKED, **cache).logits
    assert_near(got, alone(slow, IDS, LENGTHS))
    with pytest.raises(ValueError, match="comes from a packed batch"):
        in_calls(fast, IDS, 7, cache)
    next(iter(cache.values())).reset()
    assert_near(in_calls(fast, IDS, [6, 1], cache), whole(slow))
    with pytest.raises(ValueError, match="holds earlier tokens"):
        fast(IDS, use_cache=True, **PACKED, **cache)


@rolls_back
@pytest.mark.parametrize("name", [it for it in UNFUSED if it != "minimax"])
@torch.no_grad()
def test_rejected_drafts_leave_no_trace(name):
    slow, fast = pair(name)
    keyword = new_cache(fast)
    (cache,) = keyword.values()
    in_calls(fast, IDS[:, :3], 3, keyword)
    cache.activate_past_recording(recurrent_states_to_keep=2)
    in_calls(fast, torch.cat([IDS[:, 3:5], IDS[:, :2]], 1), 4, keyword)
    cache.crop(-2)
    assert_near(in_calls(fast, IDS[:, 5:], 2, keyword), whole(slow)[:, 5:])


STATIC = dict(cache_implementation="static", disable_compile=True)
DRAFTS = dict(prompt_lookup_num_tokens=2)


@pytest.mark.parametrize(
    "name, options",
    [
        *((it, STATIC) for it in ("jamba", "recurrent_gemma")),
        *(pytest.param(it, DRAFTS, marks=rolls_back) for it in ("inkling", "jamba")),
    ],
)
def test_generating_on_other_caches(name, options):
    (slow, fast), ids = pair(name), IDS[:, :3].repeat(1, 2)
    common = dict(max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    got = fast.generate(ids, **common, **options)
    assert_near(torch.cat(got.logits), whole(slow, got.sequences)[0, 5:-1])


@kinds
def test_a_pickled_model_has_torch_func_grad_and_is_restored(name):
    slow, fast = pair(name)
    fast = pickle.loads(pickle.dumps(fast))

    def loss(weights):
        keywords = PACKED | {"use_cache": False}
        return (
            torch.func.functional_call(fast, weights, IDS, keywords).logits.sin().sum()
        )

    got = torch.func.grad(loss)(dict(fast.named_parameters()))
    assert_near(got, gradients(slow, alone(slow, IDS, LENGTHS).sin().sum()), 2e-4)
    assert torch.equal(whole(kernfit.restore(fast)), whole(slow))


@kinds
def test_lora(name):
    def adapted(model):
        torch.manual_seed(2)
        targets = ["in_proj", "x_proj", "qkv_proj", "k_proj", "linear_x", "linear_out"]
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    slow, fast = adapted(stock(name)), adapted(kernfit.accelerate(stock(name)))
    ids, real = tokens(2, 4), tensor([[0, 1, 1, 1], [1, 1, 1, 0]]).bool()
    got = fast(input_ids=ids, attention_mask=real).logits[real]
    wanted = whole(slow, ids[real].view(2, -1)).flatten(0, 1)
    assert_trains_alike(fast, got, slow, wanted)


@pytest.mark.parametrize(
    "name, part",
    [
        ("minimax", "norm"),
        ("inkling", "conv1d"),
        ("mamba", "conv1d"),
        ("jamba", "dt_proj"),
        ("recurrent_gemma", "conv_1d"),
    ],
)
@torch.no_grad()
def test_a_hook_on_a_part_runs(name, part):
    slow, fast = pair(name)
    hooked = getattr(recurrent_layer(fast), part)
    hooked.register_forward_hook(lambda _, __, output: -2 * output)
    path = next(key for key, it in fast.named_modules() if it is hooked)
    for it in slow.get_submodule(path).parameters():
        it *= -2
    assert_near(fast(IDS, **PACKED).logits, alone(slow, IDS, LENGTHS))
    assert_near(in_calls(fast, IDS, [6, 1], new_cache(fast)), whole(slow))


@kinds
@torch.no_grad()
def test_offloaded_weights(name, tmp_path, called):
    model = stock(name)
    wanted = alone(model, IDS, LENGTHS)
    accelerate.disk_offload(model, tmp_path, torch.device(DEVICE))
    assert_near(kernfit.accelerate(model)(IDS, **PACKED).logits, wanted)
    assert called and all(it.is_meta for it in recurrent_layer(model).parameters())


@kinds
@torch.no_grad()
def test_weights_on_the_cpu_run_the_stock_layer(name, called, monkeypatch):
    monkeypatch.setattr(calls, "INTERPRETED", False)
    slow, ids = stock(name).cpu(), IDS.cpu()
    fast = kernfit.accelerate(copy.deepcopy(slow))
    options = dict(max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    wanted, got = (torch.cat(it.generate(ids, **options).logits) for it in (slow, fast))
    assert_near(got, wanted)
    got = fast(ids, position_ids=positions_of(LENGTHS).cpu()).logits
    assert_near(got, alone(slow, ids, LENGTHS))
    assert not called


@kinds
def test_autocast_is_no_less_exact_than_the_stock_models(name):
    if name == "inkling" and RELEASE < (5, 25):
        pytest.skip("the stock attention fills a bf16 bias with fp32's least number")
    slow, fast = pair(name)
    exact = whole(slow)

    def error(model):
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = whole(model)
            model.generate(IDS, max_new_tokens=2)
        assert all(
            it.isfinite().all() for it in gradients(model, logits.sum()).values()
        )
        return (logits - exact).norm()

    assert error(fast) < 1.5 * error(slow)


@kinds
def test_one_graph_trains_on_any_count_of_sequences(name):
    torch.compiler.reset()
    slow, fast = pair(name, **EXPERTS_COMPILE.get(name, {}))
    compiled = torch.compile(fast.train(), fullgraph=True, backend="aot_eager")
    compiled(IDS, position_ids=positions_of([7]), use_cache=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        got = compiled(IDS, **PACKED, use_cache=False).logits
    assert_trains_alike(fast, got, slow, alone(slow, IDS, LENGTHS))


@kinds
@torch.no_grad()
def test_a_model_decodes_compiled_whole(name):
    torch.compiler.reset()
    slow, fast = pair(name, **EXPERTS_COMPILE.get(name, {}))
    cache = new_cache(fast)
    in_calls(fast, IDS[:, :5], 5, cache)
    compiled = torch.compile(fast, fullgraph=True, backend="eager")
    got = [in_calls(it, IDS[:, [t]], 1, cache) for it, t in ((compiled, 5), (fast, 6))]
    assert_near(torch.cat(got, 1), whole(slow)[:, 5:])


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("minimax", dict(sliding_window=3), "sliding_window needs a row for each"),
        ("inkling", dict(log_scaling_n_floor=6), "packed in rows of over 6 tokens"),
    ],
)
@torch.no_grad()
def test_attention_that_cannot_be_packed_is_refused(name, changes, message):
    slow, fast = pair(name, **changes)
    assert_near(whole(fast), whole(slow))
    with pytest.raises(ValueError, match=message):
        fast(IDS, **PACKED)


@torch.no_grad()
def test_the_language_model_inside_inkling():
    text = stock("inkling")
    config = transformers.InklingConfig(text_config=text.config.to_dict())
    with torch.device("meta"):  # for the towers, which text does not reach
        model = transformers.InklingForConditionalGeneration(config).eval()
    model.model.language_model, model.lm_head = text.model, text.lm_head
    real = tensor([[1] * 6 + [0]]).bool()
    wanted = alone(model, IDS[:, :6], [5, 1])
    got = kernfit.accelerate(model)(IDS, attention_mask=real, **PACKED).logits
    assert_near(got[:, :6], wanted)


@torch.no_grad()
def test_inklings_windows_stay_in_fp32():
    dtypes = []
    for model in pair("inkling"):
        in_calls(model.bfloat16(), IDS, [6, 1], cache := new_cache(model))
        dtypes.append({key: it.dtype for key, it in cache_contents(cache).items()})
    assert dtypes[1] == dtypes[0] and dtypes[1]["conv 3"] == torch.float32


def test_an_rg_lru_that_hardly_decays_has_the_stock_models_bounded_gradient():
    models = pair("recurrent_gemma")
    for model in models:
        model.model.layers[0].temporal_block.rg_lru.recurrent_param.data[::2] = -25
    slow, fast = (gradients(it, whole(it).sin().sum()) for it in models)
    assert_near(fast, slow, 2e-4)


@torch.no_grad()
def test_the_rg_lru_begins_at_position_0_and_at_no_other():
    slow, fast = pair("recurrent_gemma")
    later = dict(position_ids=positions_of([7]) + 3)
    assert_near(fast(IDS, **later).logits, slow(IDS, **later).logits)


@torch.no_grad()
def test_a_hook_on_the_rg_lru_runs_the_stock_block():
    models = pair("recurrent_gemma")
    cache = new_cache(models[1])
    in_calls(models[1], IDS, 7, cache)
    for model in models:
        part = model.model.layers[0].temporal_block.rg_lru
        part.register_forward_hook(lambda _, __, output: 3 * output)
    assert_near(models[1](IDS, **PACKED).logits, alone(models[0], IDS, LENGTHS))
    with pytest.raises(ValueError, match="has got a hook or left the GPU since"):
        in_calls(models[1], IDS[:, :1], 1, cache)
