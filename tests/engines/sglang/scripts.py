"""What the tests ask of a deployment."""

from deployment import Request, prompt

TRACKING = {"mamba_track_interval": 64}
# What `conversations` finds in the radix cache under TRACKING: the states from
# the end of a chunk, from a step, and from where two prompts part.
HITS = [0, 0, 0, 128, 64, 0, 64]
# SGLang pads a batch to the next of these sizes.
GRAPHS = {"batches": [2, 4], "prefills": [32, 128]}


def drafts(algorithm="NEXTN", count=3, **options):
    chain = {
        "speculative_algorithm": algorithm,
        "speculative_num_steps": count,
        "speculative_num_draft_tokens": count + 1,
        "speculative_eagle_topk": 1,
        "attention_backend": "triton",
    }
    return chain | options


def start_only(rank):
    """For what is decided at start-up."""


def two_prompts(rank, **keywords):
    rank.serve([Request(prompt(70, 0), 4), Request(prompt(5, 1), 3)], **keywords)


def conversations(rank, **keywords):
    """A prompt in two chunks, an answer longer than a journal, a latecomer, and prefix hits."""
    rank.spoil_slots()
    shared = prompt(70, 0)
    rank.serve(
        [
            Request(shared + prompt(80, 1), 3),
            Request(prompt(58, 2), 20),
            Request(prompt(5, 3), 4, delay=3),
        ],
        [
            Request(prompt(3, 4), 3, continues=0),
            Request(prompt(9, 5), 3, continues=1),
            Request(shared + prompt(70, 6), 2),
        ],
        [Request(shared + prompt(2, 7), 2)],
        **keywords,
    )
