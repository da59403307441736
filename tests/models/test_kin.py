"""The architectures that have another's recurrent layer, in other surroundings."""

import pytest
import torch
import transformers
from conftest import DEVICE
from tiny_models import (
    KIN,
    KIN_HERE,
    alone,
    assert_near,
    cached,
    config_of,
    gradients,
    pair,
    positions_of,
    recurrent_layer,
    stock,
    tensor,
    tokens,
)
from tiny_models import called as called

import kernfit

IDS, LENGTHS = tokens(1, 8), [5, 3]
PACKED = dict(position_ids=positions_of(LENGTHS))


@pytest.mark.parametrize("name", KIN_HERE)
def test_a_packed_batch_trains(name):
    """Or one sequence, where this release's attention takes no more."""
    (slow, fast), lengths = pair(name), LENGTHS if name in KIN else [sum(LENGTHS)]
    got = fast.train()(IDS, position_ids=positions_of(lengths)).logits
    wanted = alone(slow, IDS, lengths)
    assert_near(got, wanted)
    wanted = gradients(slow, wanted.sin().sum())
    assert_near(gradients(fast, got.sin().sum()), wanted, 2e-4)


@pytest.mark.parametrize("name", KIN_HERE)
def test_generating_from_left_padding(name):
    (slow, fast), mask = pair(name), tensor([[0, 0, 1, 1, 1, 1, 1, 1]])
    options = dict(max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    got = fast.generate(IDS * mask, attention_mask=mask, **options)
    wanted = slow.generate(IDS[:, 2:], **options)
    assert_near(torch.cat(got.logits), torch.cat(wanted.logits))


@pytest.mark.parametrize("name", ["glm5_next", "bailing_hybrid"])
@pytest.mark.parametrize("hooked", ["conv1d", "forget_gate"])
@torch.no_grad()
def test_a_bounded_decay_holds_in_separate_operations(name, hooked):
    slow, fast = pair(name)
    getattr(recurrent_layer(fast), hooked).register_forward_hook(lambda *_: None)
    assert_near(fast(IDS).logits, slow(IDS).logits)


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_a_sliding_window_counts_a_packed_sequences_real_tokens(static):
    (slow, fast), real = pair("lfm3"), tensor([[1, 1, 0, 1, 1, 1, 1, 1]]).bool()
    cache = transformers.StaticCache(fast.config, max_cache_len=12) if static else None
    labels = tensor([[0] * 6 + [1] * 2])
    got = fast(IDS, attention_mask=real, seq_idx=labels, cache=cache).logits[real]
    assert_near(got[None], alone(slow, IDS[real][None], [5, 2]))


@torch.no_grad()
def test_indexed_attention_takes_one_packed_row():
    (slow, fast), real = pair("qwen4"), tensor([[0, 1, 1, 1, 1, 1, 1, 0]]).bool()
    got = fast(IDS, attention_mask=real, **PACKED).logits[real]
    assert_near(got[None], alone(slow, IDS[real][None], [4, 2]))
    with pytest.raises(ValueError, match="indexed_attention takes one such row"):
        fast(tokens(2, 8), **PACKED)


@torch.no_grad()
def test_n_gram_embeddings_never_reach_across_sequences_or_padding(caplog):
    grams = dict(ple_layer_ids=[1], ple_embed_dim=16, ngram_vocab_size_base=50)
    slow, fast = pair("qwen4_moe", **grams, eos_token_id=1)
    assert "does not serve a dilated convolution" in caplog.text
    cache = cached(fast(IDS[:, :7], use_cache=True))
    assert_near(fast(IDS[:, 7:], **cache).logits, slow(IDS).logits[:, 7:])
    with pytest.raises(ValueError, match="is packed, and this model's n-gram"):
        fast(IDS, **PACKED)
    with pytest.raises(ValueError, match="has padding between tokens"):
        fast(IDS, attention_mask=tensor([[1, 0] * 4]))


def test_a_gate_that_no_kernel_has_is_named():
    model = stock("qwen4")
    model.model.layers[0].linear_attn.norm.activation = "gelu"
    with pytest.raises(ValueError, match="its gate's activation is gelu"):
        kernfit.accelerate(model)


@torch.no_grad()
def test_the_language_model_inside_lfm3_vl():
    text = config_of("lfm3").to_dict()
    vision = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2)
    config = transformers.Lfm3VlConfig(
        text_config=text, vision_config=vision, projector_hidden_size=8
    )
    model = transformers.Lfm3VlForConditionalGeneration(config).to(DEVICE).eval()
    model.model.language_model.load_state_dict(stock("lfm3").model.state_dict())
    wanted = alone(model, IDS, LENGTHS)
    assert_near(kernfit.accelerate(model)(IDS, **PACKED).logits, wanted)


@pytest.mark.skipif(
    not hasattr(transformers, "LiquidCodecDecoderConfig"), reason="an early release"
)
@torch.no_grad()
def test_liquid_codecs_decoder(called):
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=4, head_dim=8)
    config = transformers.LiquidCodecDecoderConfig(
        **sizes, n_fft=16, hop_length=4, upsampling_factor=2, initializer_range=0.2
    )
    model = transformers.LiquidCodecDecoderModel(config).to(DEVICE).eval()
    latents = torch.randn(1, model.quantizer_out_proj.in_features, 4, device=DEVICE)
    wanted = model(latents).audio_values
    assert_near(kernfit.accelerate(model)(latents).audio_values, wanted)
    assert called == ["causal_conv1d"] * 3
