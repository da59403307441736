"""Each sequence of a packed batch is as if alone, however the batch says where they lie."""

import pytest
import torch
import transformers
from conftest import DEVICE
from tiny_models import (
    ARCHITECTURES,
    KINDS,
    alone,
    assert_near,
    cached,
    gradients,
    pair,
    positions_of,
    recurrent_layer,
    tensor,
    tokens,
)
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils

import kernfit

IDS, LENGTHS = tokens(1, 5), [3, 2]


def collated(**options):
    features = [{"input_ids": it.tolist()} for it in IDS[0].split(LENGTHS)]
    batch = transformers.DataCollatorWithFlattening(**options)(features)
    return {k: it.to(DEVICE) if torch.is_tensor(it) else it for k, it in batch.items()}


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_transformers_own_collator_with_the_default_cache(name):
    stock, fast = pair(name)
    wanted = alone(stock, IDS, LENGTHS)
    for flash in (False, True):
        assert_near(fast(**collated(return_flash_attn_kwargs=flash)).logits, wanted)


@pytest.mark.parametrize(
    "name, form",
    [
        ("qwen3_5", "position_ids"),
        ("mamba2", "cu_seq_lens_q"),
        *(("lfm2", it) for it in ("position_ids", "seq_idx", "cu_seq_lens_q")),
    ],
)
def test_several_padded_rows_train(name, form):
    (stock, fast), ids = pair(name), tokens(2, 5)
    mask = tensor([[1, 1, 0, 1, 1], [0, 1, 0, 1, 1]])
    given = {
        "position_ids": [[0, 1, 0, 0, 1], [1, 0, 1, 1, 0]],
        "seq_idx": [[7, 7, 7, 2, 2], [0, 2, 0, 2, 7]],
        # Without the padding, or with it.
        "cu_seq_lens_q": [0, 2, 4, 6, 7] if name == "lfm2" else [0, 3, 5, 9, 10],
    }
    got = fast.train()(ids, attention_mask=mask, **{form: tensor(given[form])})
    got = got.logits[mask.bool()][None]
    wanted = alone(stock, ids[mask.bool()][None], [2, 2, 2, 1])
    assert_near(got, wanted)
    wanted = gradients(stock, wanted.square().sum())
    assert_near(gradients(fast, got.square().sum()), wanted, 2e-4)


@torch.no_grad()
def test_offsets_count_along_all_rows():
    (stock, fast), ids = pair("lfm2"), tokens(2, 3)
    got = fast(ids, cu_seq_lens_q=tensor([0, 2, 3, 6]).int()).logits
    assert_near(got.view(1, 6, -1), alone(stock, ids.view(1, 6), [2, 1, 3]))


@torch.no_grad()
def test_only_the_texts_positions_pack_among_an_images():
    stock, fast = pair("qwen3_5")
    image = tensor([[0, 1, 1, 1, 3], [0, 1, 1, 2, 3], [0, 1, 2, 1, 3]])[:, None]
    wanted = stock(IDS, position_ids=image).logits
    assert_near(fast(IDS, position_ids=image).logits, wanted)
    both = torch.cat([positions_of(LENGTHS)[None], image])
    wanted = stock(IDS[:, 3:], position_ids=image[..., 3:]).logits
    assert_near(fast(IDS, position_ids=both).logits[:, 3:], wanted)


@torch.no_grad()
def test_a_mask_for_each_pair_of_tokens_packs_and_pads():
    stock, fast = pair("nemotron_h")
    labels, real = tensor([0, 0, 1, 1, 1]), tensor([1, 1, 1, 0, 1]).bool()
    mask = (labels[:, None] == labels).tril() & real
    got = fast(IDS, attention_mask=mask[None, None]).logits
    assert_near(got[:, real], alone(stock, IDS[:, real], [2, 2]))


@torch.no_grad()
def test_eager_attention_with_a_static_cache():
    stock, fast = pair("lfm2")
    fast.set_attn_implementation("eager")
    cache = transformers.StaticCache(config=fast.config, max_cache_len=8)
    got = fast(IDS, None, positions_of(LENGTHS), cache).logits
    assert_near(got, alone(stock, IDS, LENGTHS))


def like_flash(module, q, k, v, mask, *, scaling, cu_seq_lens_q, max_length_q, **_):
    """Attention that knows offsets into all rows, and no mask."""
    lengths, (rows, _, T, _) = cu_seq_lens_q.diff().tolist(), q.shape
    assert mask is None and max(lengths) <= max_length_q
    parts = (it.transpose(0, 1).flatten(1, 2).split(lengths, 1) for it in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    y = [attend(*it, is_causal=True, scale=scaling) for it in zip(*parts, strict=True)]
    return torch.cat(y, 1).transpose(0, 1).unflatten(0, (rows, T)), None


@torch.no_grad()
def test_flash_attention_is_given_offsets():
    (stock, fast), ids = pair("granitemoehybrid"), tokens(2, 4)
    transformers.AttentionInterface.register("offsets", like_flash)
    masking_utils.AttentionMaskInterface.register(
        "offsets", masking_utils.flash_attention_mask
    )
    fast.config._attn_implementation = "offsets"
    labels = tensor([[0, 0, 1, 1], [0, 0, 0, 1]])
    got = fast(ids, seq_idx=labels).logits.view(1, 8, -1)
    assert_near(got, alone(stock, ids.view(1, 8), [2, 2, 3, 1]))
    real = tensor([[1, 1, 1, 0], [0, 1, 1, 1]]).bool()
    got = fast(ids, attention_mask=real, seq_idx=labels).logits[real][None]
    assert_near(got, alone(stock, ids[real][None], [2, 1, 2, 1]))
    with pytest.raises(ValueError, match="has padding within it"):
        fast(ids, attention_mask=tensor([[1] * 4, [1, 0, 1, 1]]), seq_idx=labels)


@pytest.mark.parametrize("name, reentrant", [("lfm2", False), ("mamba2", True)])
def test_a_checkpointed_layer_keeps_its_bounds_through_another_call(name, reentrant):
    stock, fast = pair(name)
    wanted = gradients(stock, alone(stock, IDS, LENGTHS).sin().sum())
    fast.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = fast(IDS, position_ids=positions_of(LENGTHS)).logits.sin().sum()
    fast(IDS, position_ids=positions_of([1, 4]))
    loss.backward()
    assert_near({key: it.grad for key, it in fast.named_parameters()}, wanted, 2e-4)


@torch.no_grad()
def test_a_layer_that_is_called_by_itself_takes_positions():
    layer, x = recurrent_layer(pair("qwen3_5")[1]), torch.randn(1, 5, 32, device=DEVICE)
    assert_near(layer(x, position_ids=positions_of(LENGTHS))[:, 3:], layer(x[:, 3:]))
    with pytest.raises(
        ValueError, match=r"seq_idx has shape \[1, 2\]; expected \[1, 5\]"
    ):
        layer(x, seq_idx=tensor([[0, 1]]))


@pytest.mark.parametrize("name", ["mamba2", "lfm2", "falcon_h1"])
@torch.no_grad()
def test_a_cache_is_refused_next_to_a_packed_batch_until_it_is_reset(name):
    (stock, fast), packed = pair(name), dict(position_ids=positions_of(LENGTHS))
    keyword = cached(fast(IDS, use_cache=True, **packed))
    with pytest.raises(ValueError, match="comes from a packed batch"):
        fast(IDS, use_cache=True, **keyword)
    (cache,) = keyword.values()
    cache.reset()
    got = [fast(it, use_cache=True, **keyword).logits for it in IDS.split(4, 1)]
    assert_near(torch.cat(got, 1), stock(IDS).logits)
    with pytest.raises(ValueError, match="holds earlier tokens"):
        fast(IDS, use_cache=True, **packed, **keyword)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("form", ["seq_idx", "cu_seq_lens_q"])
@torch.no_grad()
def test_one_sequence_leaves_a_cache_to_continue(name, form):
    stock, fast = pair(name)
    given = tensor([[3] * 4] if form == "seq_idx" else [0, 4]).int()
    cache = cached(fast(IDS[:, :4], use_cache=True, **{form: given}))
    got = fast(IDS[:, 4:], use_cache=True, **cache).logits
    assert_near(got, stock(IDS).logits[:, 4:])


@torch.no_grad()
def test_bounds_reach_the_layers_of_a_subclass():
    model = pair("mamba2")[0]
    wanted = alone(model, IDS, LENGTHS)
    model.__class__ = type("Sharded", (type(model),), {})
    assert_near(kernfit.accelerate(model)(**collated()).logits, wanted)


class Waits(TorchDispatchMode):
    """Counts the sums that find a call's bounds, each of which the host reads."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.overloadpacket is torch.ops.aten.sum:
            self.count += arguments[0].dtype == torch.bool
        return function(*arguments, **keywords or {})


@torch.no_grad()
def test_a_model_waits_once_for_all_layers_and_not_in_a_plain_step():
    _, fast = pair("mamba2", num_hidden_layers=2)
    cache = cached(fast(IDS[:, :2], use_cache=True))
    with Waits() as waits:
        fast(IDS[:, :1], position_ids=tensor([[2]]), **cache)
        assert waits.count == 0
        fast(IDS, attention_mask=tensor([[1, 1, 1, 1, 0]]), seq_idx=IDS)
        assert waits.count == 1
