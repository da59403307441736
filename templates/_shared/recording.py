"""Reports each new kind of call to `kernfit capture`, which names a folder for it."""

import json
import os

from .assumptions import Facts


def record(operation: str, facts: Facts) -> None:
    """Written at once and by process, so that a crash or a fork loses nothing."""
    if folder := os.environ.get("KERNFIT_CAPTURE"):
        with open(os.path.join(folder, f"{os.getpid()}.jsonl"), "a") as log:
            log.write(json.dumps([operation, dict(facts)]) + "\n")
