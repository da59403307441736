"""Runs SGLang's real scheduler on a tiny model, a process to a rank, with an oracle on each recurrent layer."""

import contextlib
import json
import logging
import math
import multiprocessing.connection
import os
import random
import signal
import tempfile
import traceback
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
import without_gpu  # noqa: F401
from cpu_graphs import Graph, as_one_step
from oracle import ORACLES
from recorded_graphs import capture
from sglang.srt.managers.io_struct import ShutdownReq, TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs
from sglang.srt.utils.process import kill_itself_when_parent_died
from tiny_configs import CONFIGS
from warm_up import launch_each_kernel

launch_each_kernel()

PATIENCE = 300  # seconds
TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}
OPTIONS = {
    "device": "cpu",
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "disable_cuda_graph": True,
    "nccl_port": 1,  # unused, but SGLang would otherwise probe for one
    "mem_fraction_static": 0.9,
    "max_total_tokens": 2048,
    "max_running_requests": 4,
    "max_mamba_cache_size": 24,
    "chunked_prefill_size": 128,
    "random_seed": 0,
}


def prompt(length, seed):
    return random.Random(seed).choices(range(3, 60), k=length)


@dataclass
class Request:
    prompt: list
    answer: int  # tokens
    delay: int = 0  # passes, after the request before it
    # The index of a request whose prompt and answer come before this prompt.
    continues: int | None = None
    lora: str | None = None


@dataclass
class Report:
    """Of one rank."""

    rank: int
    lines: list = field(default_factory=list)  # that kernfit logged
    # By kind of pass: the squared norms of the error and of the truth, for each sequence and layer.
    errors: dict = field(default_factory=lambda: defaultdict(list))
    counts: Counter = field(default_factory=Counter)
    hits: list = field(default_factory=list)  # each request's cached tokens
    accepted: set = field(default_factory=set)  # the numbers of drafts that stood
    answers: list = field(default_factory=list)
    notes: dict = field(default_factory=dict)  # a test's own

    def assert_accurate(self, dtype="bfloat16"):
        """Each kind of pass is held to the mixers' tolerance, and each sequence of each to thrice that.

        A sequence may be one token, and the norm magnifies one whose output cancels.
        """
        assert self.errors, "no layer was compared"
        for kind, pairs in self.errors.items():
            assert _relative(pairs) < TOLERANCES[dtype], kind
            assert max(_relative([it]) for it in pairs) < 3 * TOLERANCES[dtype], kind


def _relative(pairs):
    error, truth = map(sum, zip(*pairs, strict=True))
    return math.inf if math.isnan(error) else math.sqrt(error / truth)


class Finished(Exception):
    pass


class Rank:
    def __init__(self, scheduler, report):
        self.scheduler, self.report = scheduler, report
        self.runner = scheduler.tp_worker.model_runner
        self.pool = self.runner.req_to_token_pool.mamba_pool
        backend = self.runner.attn_backend
        self.backend = getattr(backend, "linear_attn_backend", backend)
        modules = self.runner.model.modules()
        self.layers = [it for it in modules if type(it).__name__ in ORACLES]
        self.requests, self.tokens, self.verified = {}, {}, {}

    def serve(self, *waves, graphs=None, watched=True):
        """Each wave of requests waits until those before have finished.

        `graphs` are the arguments of `capture`.
        """
        scheduler, waves, arriving, sent = self.scheduler, list(waves), [], []
        enqueue, ingest = scheduler._add_request_to_queue, scheduler.ingest_requests

        def remember(request, *arguments, **keywords):
            self.requests[request.rid] = request
            enqueue(request, *arguments, **keywords)

        def pull(receiver):
            if not arriving and scheduler.is_fully_idle():
                if not waves:
                    return [ShutdownReq()]
                arriving.extend(waves.pop(0))
            before = len(sent)
            while arriving and not arriving[0].delay:
                sent.append(self._tokenized(arriving.pop(0), str(len(sent))))
            if arriving:
                arriving[0] = replace(arriving[0], delay=arriving[0].delay - 1)
            return sent[before:]

        def ingest_or_stop(*arguments, **keywords):
            if scheduler.gracefully_exit:  # which the loop of a pipeline ignores
                raise Finished
            return ingest(*arguments, **keywords)

        scheduler._add_request_to_queue = remember
        scheduler.ingest_requests = ingest_or_stop
        if scheduler.recv_from_tokenizer is not None:
            type(scheduler.request_receiver)._pull_raw_reqs = pull
        self._randomize()
        if watched:
            self._watch()
        if graphs:
            capture(self.runner, **graphs)
        with contextlib.suppress(Finished):
            scheduler.run_event_loop()
        for it in self.requests.values():
            self.report.hits.append(it.cached_tokens)
            self.report.answers.append(list(it.output_ids))
            self.report.counts["retractions"] += it.retraction_count

    def spoil_slots(self):
        """With NaN: all at first, and then each that SGLang hands out, which it would clear."""

        def spoil(slots):
            for it in (*self.pool.mamba_cache.conv, self.pool.mamba_cache.temporal):
                it.view(torch.uint8)[:, slots] = 255
            self.report.counts["spoiled"] += 1

        spoil(slice(None))
        self.pool.clear_slots = spoil

    def _tokenized(self, request, rid):
        tokens = request.prompt
        if request.continues is not None:
            earlier = self.requests[str(request.continues)]
            tokens = [*earlier.origin_input_ids, *earlier.output_ids, *tokens]
        sampling = SamplingParams(
            max_new_tokens=request.answer, temperature=0, ignore_eos=True
        )
        sampling.normalize(None)
        unused = "input_text input_embeds mm_inputs token_type_ids token_ids_logprob"
        return TokenizedGenerateReqInput(
            rid=rid,
            input_ids=array("q", tokens),
            sampling_params=sampling,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            stream=False,
            lora_id=request.lora and self._lora_id(request.lora),
            **dict.fromkeys(unused.split()),
        )

    def _lora_id(self, name):
        known = self.runner.lora_manager.lora_refs.values()
        return next(it.lora_id for it in known if it.lora_name == name)

    @torch.no_grad()
    def _randomize(self):
        """Weights under which the states matter: some heads remember a whole prompt."""
        drafter = self.scheduler.draft_worker
        models = [self.runner.model]
        models += [drafter.draft_worker.draft_runner.model] if drafter else []
        own = {it for layer in self.layers for it in layer.parameters()}
        for model in models:
            for index, (name, it) in enumerate(model.named_parameters()):
                torch.manual_seed(index + 1000 * self.report.rank * (it in own))
                it.copy_(_weight(name, it.shape, it.ndim > 1))

    def _watch(self):
        forward, now = self.runner.forward, {}

        def noting(batch, *arguments, **keywords):
            now["kind"], now["histories"] = self._read(batch)
            replays = Graph.replays
            result = forward(batch, *arguments, **keywords)
            how = "replayed " * (Graph.replays > replays)
            self.report.counts[how + now["kind"]] += 1
            return result

        self.runner.forward = noting
        for layer in self.layers:
            self._compare(layer, now)

    def _compare(self, layer, now):
        oracle = ORACLES[type(layer).__name__](layer)
        for it in self.runner.model.modules():
            if getattr(it, "mamba", None) is layer and hasattr(it, "mup_vector"):
                oracle.scales = it.mup_vector

        def note_input(module, arguments, keywords):
            now["input"] = arguments[0] if arguments else keywords["hidden_states"]

        def check(hidden_states, found):
            if "kind" not in now:  # a warm-up
                return
            expected, start = oracle(hidden_states, now["histories"]), 0
            assert found.isfinite().all(), "NaN in a result, or in its padding"
            for length in self.lengths:
                own = slice(start, start := start + length)
                pair = found[own] - expected[own], expected[own]
                squares = [it.square().sum().item() for it in pair]
                self.report.errors[now["kind"]].append(squares)

        def note_result(module, arguments):
            as_one_step(partial(check, now["input"], arguments[0]))

        # Models call Mamba-2's layer through the backend, and so without its hooks.
        first = getattr(layer, "in_proj", layer)
        first.register_forward_pre_hook(note_input, with_kwargs=True)
        oracle.last.register_forward_pre_hook(note_result)

    def _read(self, batch):
        """The kind of pass, and for each token all that lead up to it, itself included."""
        mode, histories = batch.forward_mode, []
        self.lengths = [len(batch.input_ids) // batch.batch_size] * batch.batch_size
        if mode.is_extend_without_speculative():
            self.lengths = batch.extend_seq_lens_cpu
        pairs = iter(
            zip(batch.positions.tolist(), batch.input_ids.tolist(), strict=True)
        )
        for rid, length in zip(batch.rids, self.lengths, strict=True):
            known = self.tokens.setdefault(
                rid, list(self.requests[rid].origin_input_ids)
            )
            for index in range(length):
                position, token = next(pairs)
                if mode.is_target_verify() and index == 0:
                    self._note_accepted(rid, position)
                known[position : position + 1] = [token]
                histories.append(tuple(known[: position + 1]))
        return mode.name.lower(), histories

    def _note_accepted(self, rid, position):
        if rid in self.verified:
            self.report.accepted.add(position - self.verified[rid] - 1)
        self.verified[rid] = position


def _weight(name, shape, is_matrix):
    rates = torch.linspace(-5, -1, shape.numel()).view(shape)
    if name.endswith("A_log"):
        return rates
    if name.endswith(".A"):
        return -rates.exp()
    if "lm_head" in name:
        # Only two tokens win, so that about half of all drafts are right.
        weight = torch.zeros(shape)
        weight[1] = torch.randn(shape[1])
        weight[2] = -weight[1]
        return weight
    if "embed" in name or name.endswith("bias"):
        return torch.randn(shape)
    return torch.randn(shape) / shape[-1] ** 0.5 if is_matrix else 1 + torch.rand(shape)


def deploy(model, script, config=None, kernels="kernfit", before=None, **options):
    """The report of each rank, after `script(rank)`. `before()` runs ahead of the scheduler."""
    with tempfile.TemporaryDirectory() as folder:
        options = OPTIONS | options | {"model_path": folder}
        dtype = {"dtype": options.get("dtype", "bfloat16")}
        config = CONFIGS[model] | dtype | (config or {})
        Path(folder, "config.json").write_text(json.dumps(config))
        if drafter := options.pop("drafter", None):
            path = Path(folder, "drafter")
            path.mkdir()
            (path / "config.json").write_text(json.dumps(CONFIGS[drafter] | dtype))
            options["speculative_draft_model_path"] = str(path)
        fork, children = multiprocessing.get_context("fork"), []
        try:
            for rank in range(options.get("tp_size", 1) * options.get("pp_size", 1)):
                ours, theirs = fork.Pipe(duplex=False)
                arguments = theirs, rank, script, kernels, before, options
                children.append((fork.Process(target=_run, args=arguments), ours))
                children[-1][0].start()
                theirs.close()
            return _collect([pipe for _, pipe in children])
        finally:
            for child, _ in children:
                child.kill()
                child.join()


def _collect(pipes):
    """A rank that fails would leave the others waiting for it."""
    reports = {}
    while waiting := [it for it in pipes if it not in reports]:
        ready = multiprocessing.connection.wait(waiting, timeout=PATIENCE)
        assert ready, "SGLang did not finish"
        reports[ready[0]] = ready[0].recv()
        if isinstance(reports[ready[0]], str):
            raise Failed(reports[ready[0]])
    return [reports[it] for it in pipes]


class Failed(Exception):
    """With the traceback of a rank."""


def _run(pipe, rank, script, kernels, before, options):
    kill_itself_when_parent_died()
    try:
        report = Report(rank)
        handler = logging.Handler()
        handler.emit = lambda record: report.lines.append(record.getMessage())
        logging.getLogger("kernfit").addHandler(handler)
        logging.getLogger("kernfit").setLevel(logging.INFO)
        tempfile.tempdir = folder = options["model_path"]  # for its sockets
        os.environ["KERNFIT_KERNELS"] = kernels
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/ranks"
        if before:
            before()
        load_plugins()
        arguments = ServerArgs(**options)
        arguments.resolve_once()
        arguments.check_server_args()
        ranks = SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=0)
        publish(arguments, role="scheduler", ranks=ranks)
        script(Rank(Scheduler(arguments, PortArgs.init_new(arguments)), report))
        pipe.send(report)
    except BaseException:
        pipe.send(traceback.format_exc())
    signal.pause()  # another rank may still need this one's end of a connection
