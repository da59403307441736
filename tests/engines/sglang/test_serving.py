"""SGLang's scheduler drives the plug-in, and each recurrent layer is held to float64 at each pass."""

import json
from functools import partial

import pytest
import torch
from cpu_graphs import Graph, capturing
from deployment import Request, deploy, prompt
from recorded_graphs import stand_in
from safetensors.torch import save_file
from scripts import GRAPHS, HITS, TRACKING, conversations, drafts, two_prompts
from sglang.srt.layers.attention.mamba.mamba2_metadata import ForwardStateSlots
from sglang.srt.managers import scheduler
from without_gpu import allow_determinism, allow_fp8, allow_lora, allow_stock_kernels

from kernfit import ops
from kernfit.templates._engines.sglang.pages import accepted_in

# Mamba-2's skip hides much of its state, so its tests mostly run in fp16, for the finer tolerance.
FAMILIES = ["qwen3_5", "kimi", "nemotron"]
in_graphs = partial(conversations, graphs=GRAPHS)


def assert_served(report, store="its cache", dtype="bfloat16"):
    (line,) = report.lines
    assert line.startswith("kernfit runs") and f" on {store}" in line
    report.assert_accurate(dtype)


@pytest.mark.parametrize("model", [*FAMILIES, "qwen3_next", "falcon"])
def test_the_oracle_agrees_with_sglangs_own_kernels(model):
    (report,) = deploy(model, two_prompts, kernels="", before=allow_stock_kernels)
    assert not report.lines
    report.assert_accurate()


@pytest.mark.parametrize(
    "model", ["qwen3_5_moe", "qwen3_5_vision", "qwen3_5_moe_vision"]
)
def test_the_other_classes_of_qwen3_5(model):
    assert_served(*deploy(model, two_prompts))


@pytest.mark.parametrize("model", ["granite", "falcon", "mamba2"])
def test_the_other_models_of_mamba2(model):
    script = partial(two_prompts, graphs={"batches": [3], "prefills": [80]})
    (report,) = deploy(model, script, attention_backend="triton")
    assert_served(report)
    assert report.counts["replayed decode"]


@pytest.mark.parametrize(
    "model, config",
    [
        ("qwen3_5", {"output_gate_type": "sigmoid"}),
        ("qwen3_next", {"linear_num_key_heads": 1, "linear_num_value_heads": 3}),
        ("nemotron", {"use_conv_bias": False, "mamba_conv_bias": False}),
    ],
    ids=["sigmoid_gate", "three_values_to_a_key", "no_conv_bias"],
)
def test_other_configs(model, config):
    assert_served(*deploy(model, two_prompts, config))


@pytest.mark.parametrize(
    "model, dtype",
    [("qwen3_5", "float32"), ("kimi", "bfloat16"), ("nemotron", "float16")],
)
def test_mixed_batches_and_prefix_hits_in_spoiled_slots(model, dtype):
    options = TRACKING | {"enable_mixed_chunk": True, "dtype": dtype}
    (report,) = deploy(model, conversations, **options)
    assert_served(report, dtype=dtype)
    assert set(report.errors) == {"extend", "mixed", "decode"}
    assert report.hits == HITS and report.counts["spoiled"] > 1


@pytest.mark.parametrize(
    "strategy, hits",
    [("no_buffer", [0, 0, 0, 152, 77, 0, 0]), ("extra_buffer_lazy", HITS)],
)
def test_the_radix_caches_other_strategies(strategy, hits):
    options = {
        "mamba_radix_cache_strategy": strategy,
        "disable_overlap_schedule": strategy == "no_buffer",
    }
    (report,) = deploy(
        "nemotron", conversations, dtype="float16", **TRACKING, **options
    )
    assert_served(report, dtype="float16")
    assert report.hits == hits


def test_slots_are_recycled():
    def script(rank):
        rank.serve([Request(prompt(9, seed), 3 + seed) for seed in range(5)])

    options = {"max_mamba_cache_size": 2, "disable_radix_cache": True}
    (report,) = deploy("qwen3_5", script, **options)
    assert_served(report)
    assert [len(it) for it in report.answers] == [3, 4, 5, 6, 7]


def test_retracted_requests_resume():
    def script(rank):
        scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, 7
        rank.spoil_slots()
        rank.serve([Request(prompt(61 + seed, seed), 10) for seed in range(3)])

    (report,) = deploy("nemotron", script, dtype="float16", **TRACKING)
    assert_served(report, dtype="float16")
    assert report.counts["retractions"]


def test_padded_graphs_of_steps_and_prefills():
    (report,) = deploy("qwen3_5", in_graphs, attention_backend="triton", **TRACKING)
    assert_served(report)
    assert report.hits == HITS and not report.counts["decode"]
    assert report.counts["replayed decode"] and report.counts["replayed extend"]


@pytest.mark.parametrize(
    "model, script, kind, options",
    [
        ("qwen3_5", in_graphs, "replayed target_verify", drafts()),
        ("nemotron", in_graphs, "replayed target_verify", drafts(dtype="float16")),
        ("kimi", conversations, "target_verify", drafts("STANDALONE", drafter="llama")),
        (
            "qwen3_5",
            conversations,
            "target_verify",
            drafts(
                "EAGLE3", 7, drafter="eagle3", enable_mixed_chunk=True, page_size=16
            ),
        ),
    ],
    ids=["qwen3_5", "nemotron", "kimi_standalone", "seven_of_eagle3"],
)
def test_chains_of_drafts(model, script, kind, options):
    (report,) = deploy(model, script, **TRACKING, **options)
    count = options["speculative_num_steps"]
    dtype = options.get("dtype", "bfloat16")
    assert_served(report, f"its cache, with up to {count} drafts", dtype)
    assert report.hits == HITS and report.counts[kind]
    assert 0 in report.accepted and max(report.accepted) > 0


def test_the_radix_cache_takes_a_state_from_among_the_drafts():
    """The edge at 64 falls on each of a verification's four tokens."""

    def script(rank):
        rank.serve(
            [Request(prompt(60 + it, it), 9) for it in range(4)],
            [Request(prompt(2, 9), 1, continues=it) for it in range(4)],
        )

    (report,) = deploy("qwen3_5", script, dtype="float32", **TRACKING, **drafts())
    assert_served(report, dtype="float32")
    assert report.hits[4:] == [64] * 4 and len(report.accepted) > 1


def test_a_graph_can_hold_the_commit_of_drafts():
    """On a GPU SGLang captures it, and stages the slots and counts of each replay."""

    def script(rank):
        stand_in()
        states, graph = rank.pool.mamba_cache, Graph()
        staged = torch.zeros(4, 2, dtype=torch.int32)
        working, track, accepted, tracked = staged
        with capturing(graph):
            rank.runner.attn_backend.update_mamba_state_after_mtp_verify(
                accepted,
                track,
                tracked,
                None,
                state_slots=ForwardStateSlots(working, track, None),
            )
        states.temporal[:, 1:3] = 1
        staged.copy_(torch.tensor([[1, 2], [3, 4], [3, 2], [1, -1]]))
        graph.replay()
        assert accepted_in(states.conv[0])[1:5].tolist() == [3, 2, 1, 0]
        assert states.temporal[:, 3].all() and not states.temporal[:, 4].any()

    (report,) = deploy("qwen3_5", script, **drafts())
    assert "on its cache" in report.lines[0]


def test_a_warm_up_changes_no_state():
    def script(rank):
        runner = rank.runner.eager_runner
        buffers = runner._alloc_dummy_decode_buffers(3, num_tokens_per_req=4)
        runner._dummy_run(batch_size=3, buffers=buffers)
        assert rank.backend.forward_metadata.is_target_verify
        assert not rank.pool.mamba_cache.temporal.view(torch.int32).any()

    (report,) = deploy("qwen3_5", script, **drafts())
    assert "on its cache" in report.lines[0]


@pytest.mark.parametrize(
    "model, config",
    [
        ("qwen3_5", {"linear_num_key_heads": 2}),
        ("qwen3_next", {}),
        ("kimi", {}),
        ("nemotron", {"n_groups": 2, "mamba_n_groups": 2}),
    ],
)
def test_the_shards_of_two_ranks(model, config):
    first, second = deploy(model, two_prompts, config, tp_size=2)
    assert_served(first)
    second.assert_accurate()
    assert not second.lines and first.errors != second.errors


def test_the_stages_of_a_pipeline():
    for report in deploy("qwen3_5", conversations, pp_size=2, **TRACKING):
        assert_served(report)
        assert report.hits == HITS


@pytest.mark.parametrize(
    "model, options, reason",
    [
        ("qwen3_5", {"mamba_ssm_dtype": "float16"}, "states in float16"),
        ("kimi", {"mamba_ssm_dtype": "float16"}, "states in float16"),
        ("nemotron", {"enable_int8_mamba_checkpoint": True}, "--enable-int8"),
    ],
)
def test_plain_pools(model, options, reason):
    (report,) = deploy(model, conversations, **TRACKING, **options)
    assert_served(report, f"SGLang's own pools, because of {reason}")
    assert report.hits == HITS


@pytest.mark.parametrize("model", FAMILIES)
def test_plain_pools_hold_what_sglang_would_put_there(model):
    """Another component reads them, or another server that runs SGLang's own kernels."""

    def script(rank):
        rank.serve([Request(prompt(70, 0), 1)])
        states = rank.pool.mamba_cache
        rank.report.notes["pools"] = [
            it[:, 1:].float().numpy() for it in (*states.conv, states.temporal)
        ]

    options = {"mamba_ssm_dtype": "float16", "disable_overlap_schedule": True}
    (ours,) = deploy(model, script, **options)
    (stock,) = deploy(model, script, kernels="", before=allow_stock_kernels, **options)
    assert_served(ours, "SGLang's own pools")
    for found, expected in zip(ours.notes["pools"], stock.notes["pools"], strict=True):
        # The second layer's inputs already differ.
        found, expected = torch.tensor(found[0]), torch.tensor(expected[0])
        assert (found - expected).norm() < 1e-2 * expected.norm()


def test_quantized_projections():
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    # The layer of attention would need a kernel in CUDA.
    fp8 |= {"weight_block_size": [32, 32], "ignored_layers": ["model.layers.1"]}
    config = {"quantization_config": fp8}

    def script(rank):
        assert rank.layers[0].qkv_proj.weight.dtype == torch.float8_e4m3fn
        rank.serve([Request(prompt(9, 0), 2)])

    assert_served(*deploy("kimi", script, config, before=allow_fp8))


def test_a_lora_on_the_projections(tmp_path):
    sizes = {"in_proj_qkvz": 128, "out_proj": 32}
    adapter = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": [*sizes]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    torch.manual_seed(0)
    weights = {
        f"base_model.model.model.layers.0.linear_attn.{name}.lora_{half}.weight": it / 4
        for name, size in sizes.items()
        for half, it in {"A": torch.randn(4, 32), "B": torch.randn(size, 4)}.items()
    }
    save_file(weights, tmp_path / "adapter_model.safetensors")

    def script(rank):
        seen = []
        rank.layers[0].out_proj.register_forward_pre_hook(lambda _, it: seen.extend(it))
        # The oracle tells states apart by their tokens.
        rank.serve([Request([3, *prompt(8, 0)], 3, lora="tuned")], [Request([3, 4], 3)])
        tuned, *_, plain = (it[0] for it in seen if len(it) > 1)
        assert (tuned - plain).norm() > 0.1 * plain.norm()

    options = {"lora_paths": [f"tuned={tmp_path}"], "lora_backend": "torch_native"}
    assert_served(*deploy("qwen3_5_vision", script, before=allow_lora, **options))


def test_deterministic_inference_makes_every_call_batch_invariant():
    def script(rank):
        mixer, asked = ops.gated_delta_mixer, rank.report.notes.setdefault("asked", [])

        def noting(*arguments, **keywords):
            asked.append(keywords["batch_invariant"])
            return mixer(*arguments, **keywords)

        ops.gated_delta_mixer = noting
        two_prompts(rank)

    options = {
        "enable_deterministic_inference": True,
        "disable_radix_cache": True,
        "chunked_prefill_size": -1,
        "attention_backend": "triton",
    }
    (report,) = deploy("qwen3_5", script, before=allow_determinism, **options)
    assert_served(report)
    assert set(report.notes["asked"]) == {True}
