"""Runs that mix all that a server meets, on any device, and their errors against float64."""

import copy
import itertools
import random
from dataclasses import dataclass, field

import torch

from benchmarks.vllm_engine import add_request, scheduler_of


@dataclass
class Answer:
    prompt: list
    tokens: list
    logprobs: list  # of the whole vocabulary, before each of the tokens
    cached: int  # of the prompt's tokens


@dataclass
class Run:
    answers: list = field(default_factory=list)
    preemptions: int = 0
    accepted: set = field(default_factory=set)  # the counts of drafts that a step kept


def as_lists(logprobs):
    return [[row[token].logprob for token in range(len(row))] for row in logprobs]


def serve(engine, run, requests, preempt_at=None):
    """`requests` are prompts and their answers' lengths. One more arrives at each step."""
    waiting = list(enumerate(requests, len(run.answers)))
    outputs, made, preempted = {}, {}, {}
    for step in itertools.count():
        if not waiting and not engine.has_unfinished_requests():
            break
        if step == preempt_at:
            assert engine.reset_prefix_cache(reset_running_requests=True)
        if waiting:
            number, (prompt, length) = waiting.pop(0)
            add_request(engine, str(number), prompt, max_tokens=length, logprobs=-1)
        for it in engine.step():
            name, count = it.request_id, len(it.outputs[0].token_ids)
            if name in made and not it.finished:
                run.accepted.add(count - made[name] - 1)
            outputs[name], made[name] = it, count
        for name, it in scheduler_of(engine).requests.items():
            preempted[name] = it.num_preemptions
    run.preemptions += sum(preempted.values())
    for name in sorted(outputs, key=int):
        it, (output,) = outputs[name], outputs[name].outputs
        logprobs = as_lists(output.logprobs)
        tokens, cached = list(output.token_ids), it.num_cached_tokens
        run.answers.append(Answer(it.prompt_token_ids, tokens, logprobs, cached))
    return run


def words(vocabulary, count, seed=0):
    return random.Random(seed).choices(range(2, vocabulary), k=count)


def short_run(engine, vocabulary):
    """A prompt of one token, a prompt that is cut beside its steps, and steps of both."""
    return serve(engine, Run(), [([2], 5), (words(vocabulary, 59), 3)])


def mixed_run(engine, vocabulary, length=12, repeats=1, preempt_at=None):
    """Answers of `length` cross the edges of blocks, and later prompts continue them."""
    block = engine.vllm_config.cache_config.mamba_block_size
    sizes = [block - 3, 1, 2 * block - 2, 4 * block - 5] * repeats
    prompts = [words(vocabulary, size, seed) for seed, size in enumerate(sizes)]
    run = serve(engine, Run(), [(it, length) for it in prompts], preempt_at)
    # A hit is followed by a few tokens, which the journal takes, or by a prefill.
    texts = [it.prompt + it.tokens for it in run.answers[::-1]]
    texts = [
        it[: (len(it) - 2) // block * block + 2] for it in texts if len(it) > block + 2
    ]
    prompts = [it + words(vocabulary, n % 2 * 9) for n, it in enumerate(texts)]
    return serve(engine, run, [(it, length // 4) for it in prompts])


def logprobs_in_prefill(engine, run):
    """What this engine gives at each of the run's steps, with the answers as part of the prompts."""
    rows = []
    for it in run.answers:
        add_request(
            engine, "whole", it.prompt + it.tokens, max_tokens=1, prompt_logprobs=-1
        )
        while engine.has_unfinished_requests():
            for output in engine.step():
                rows += as_lists(output.prompt_logprobs[len(it.prompt) :])
    return torch.tensor(rows).double()


@torch.no_grad()
def logprobs_of(model, run):
    """What a model of transformers gives at each of the run's steps."""

    def of(answer):
        ids = torch.tensor([answer.prompt + answer.tokens[:-1]], device=model.device)
        return model(ids, use_cache=False).logits[0, len(answer.prompt) - 1 :]

    return torch.cat([of(it) for it in run.answers]).double().log_softmax(-1).cpu()


def logprobs_in(run):
    return torch.tensor([row for it in run.answers for row in it.logprobs]).double()


def worst(logprobs, truth):
    """Of any step, the root mean square of its errors. NaN if there is one."""
    return (logprobs - truth).square().mean(1).sqrt().max().item()


def assert_as_exact_as_transformers(model, run):
    ours, theirs = errors(model, run)
    assert (
        ours <= 2 * theirs
    ), f"an error of {ours:.3f}, where transformers has {theirs:.3f}"


def drafting(method, **options):
    """Three drafts, of which any number stands, by chance. The tokens are then the drafter's."""
    chances = dict(
        rejection_sample_method="synthetic",
        synthetic_acceptance_rates=[0.75, 0.5, 0.25],
    )
    options |= {"prompt_lookup_max": 1} if method == "ngram" else {}
    return dict(method=method, num_speculative_tokens=3) | chances | options


def errors(model, run):
    """Against float64: the run's, and that of `model` in transformers, in bf16."""
    truth = logprobs_of(copy.deepcopy(model).double(), run)
    return worst(logprobs_in(run), truth), worst(logprobs_of(model, run), truth)
