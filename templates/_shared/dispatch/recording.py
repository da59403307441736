"""Reports each new kind of call to `kernfit capture`, which names a folder for it."""

import contextlib
import json
import os

from ..assumptions import Facts


def record(operation: str, facts: Facts) -> None:
    """Written at once and by process, so that a crash or a fork loses nothing."""
    if folder := os.environ.get("KERNFIT_CAPTURE"):
        # The calls that are captured are the ones that have no variant yet.
        os.environ.pop("KERNFIT_STRICT", None)
        line = json.dumps([operation, dict(facts)], default=int)
        with contextlib.suppress(FileNotFoundError):  # this process outlived capture
            with open(os.path.join(folder, f"{os.getpid()}.jsonl"), "a") as log:
                log.write(f"{line}\n")
