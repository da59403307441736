"""The entry point. Every process of SGLang loads it, so it imports little until it is asked for."""

import importlib.metadata
import logging
import multiprocessing

from ..choice import chosen_package

RELEASE = "1.0.1"

logger = logging.getLogger(__name__)


def register() -> None:
    if not chosen_package():
        return
    release = importlib.metadata.version("sglang")
    if release.partition("+")[0] != RELEASE:
        return _leave(f"this is SGLang {release}, and the plug-in is for {RELEASE}")
    try:
        from .takeover import install
    except (ImportError, AttributeError) as problem:
        return _leave(f"this SGLang differs from release {RELEASE} ({problem})")
    install()


def _leave(reason: str) -> None:
    if multiprocessing.parent_process() is None:  # its children would say the same
        logger.warning("kernfit leaves this model to SGLang: %s", reason)
