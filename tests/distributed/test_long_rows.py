"""Mixers and whole models on ranks that each hold a segment of the rows, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from traffic import Layer

import kernfit
from kernfit.harness.sampling import relative_error

CUT = 3


def segment(tensor):
    return tensor[:, CUT:] if dist.get_rank() else tensor[:, :CUT]


def mixers():
    for kind in ("olmo", "mamba"):
        torch.manual_seed(0)
        layer, group = Layer(kind, dtype=torch.float32), dist.group.WORLD
        tokens = layer.tokens(8)
        y = layer(map(segment, tokens), process_group=group)
        assert relative_error(y, segment(layer.truth(tokens))) < 1e-4
        with pytest.raises(ValueError, match="cache and process_group are both given"):
            layer(tokens, cache=layer.cache(1), process_group=group)


def models():
    from tiny_models import alone, assert_near, cached, gradients, stock, tensor, tokens

    slow, group, ids = stock("mamba2"), dist.group.WORLD, tokens(2, 6)
    fast = copy.deepcopy(kernfit.accelerate(copy.deepcopy(slow), process_group=group))
    real = tensor([[1, 1, 1, 1, 1, 1], [0, 1, 0, 0, 1, 1]]).bool()
    positions = tensor([[0, 1, 0, 1, 0, 1], [0, 0, 0, 0, 1, 2]])
    output = fast(
        segment(ids), attention_mask=segment(real), position_ids=segment(positions)
    )
    wanted = output.logits.new_zeros(2, 6, output.logits.shape[2])
    wanted[real] = alone(slow, ids[real][None], [2, 2, 2, 3])[0]
    got = output.logits[segment(real)]
    assert_near(got, segment(wanted)[segment(real)])
    shares = gradients(fast, got.sin().sum())
    for it in shares.values():
        dist.all_reduce(it)
    assert_near(shares, gradients(slow, wanted.sin().sum()), 2e-4)

    with torch.no_grad():
        output = fast(segment(ids[:1]), use_cache=True)
        assert_near(output.logits, segment(slow(ids[:1]).logits))
        with pytest.raises(ValueError, match="the model has a process_group"):
            fast(ids[:1, :1], **cached(output))
        with pytest.raises(ValueError, match=r"mask has shape \[2, 6\] on rank 0"):
            fast(segment(ids), attention_mask=real)
        with pytest.raises(ValueError, match="offsets end at 6; expected those of all"):
            fast(segment(ids), cu_seq_lens_q=tensor([0, 3, 6]))
        with pytest.raises(ValueError, match="called without its model's keywords"):
            fast.backbone.layers[0].mixer(output.logits[..., :32])
        alike = kernfit.accelerate(fast)(ids[:1, :2]).logits
        assert_near(alike, slow(ids[:1, :2]).logits)

    unfused_models()
    slow.backbone.layers[0].mixer.activation = "gelu"
    with pytest.raises(ValueError, match="process_group needs every recurrent layer"):
        kernfit.accelerate(slow, process_group=group)


def unfused_models():
    """Only as far as the first recurrent layer, as attention is the trainer's."""
    from tiny_models import UNFUSED, assert_near, pair, recurrent_layer, tokens

    ids, group = tokens(1, 6), dist.group.WORLD
    for name in ("minimax", "inkling", "mamba"):
        fast, seen = pair(name)[1], []
        recurrent_layer(fast).register_forward_hook(
            lambda _, __, y, seen=seen: seen.append(y[0] if type(y) is tuple else y)
        )
        fast(ids)
        kernfit.accelerate(fast, process_group=group)(segment(ids))
        assert_near(seen[1], segment(seen[0]))
    if "recurrent_gemma" in UNFUSED:
        fast = kernfit.accelerate(pair("recurrent_gemma")[0], process_group=group)
        with pytest.raises(ValueError, match="the RG-LRU has a process_group"):
            fast(segment(ids))


@pytest.mark.parametrize("what", [mixers, models])
def test_segments_are_the_whole_rows(what):
    on_ranks(2, what)
