"""vLLM's entry point. Every process of vLLM loads it, so it imports little until asked."""

import logging
from typing import Any

from ..choice import chosen_ops, chosen_package

# A name that stays says nothing of how pages are copied, so only releases that were tested count.
RELEASES = ("0.36.0",)
LOG = logging.getLogger("vllm.kernfit")  # below vLLM's own, for its handlers


def register() -> None:
    if not chosen_package():
        return
    import vllm
    from vllm.platforms import current_platform

    chosen_ops()  # a wrong name stops vLLM before it loads a model
    if vllm.__version__.partition("+")[0] not in RELEASES:
        known = ", ".join(RELEASES)
        leave(f"this is vLLM {vllm.__version__}, and kernfit knows {known}")
        return
    platform: Any = type(current_platform)
    size_blocks = platform.update_block_size_for_backend.__func__

    def after_loading(cls: type, config: Any) -> None:
        """A worker has its whole model now, and has not yet sized, compiled or run anything."""
        try:
            from .takeover import take_over
        except ImportError as problem:
            leave(f"this vLLM differs from its release ({problem})")
            size_blocks(cls, config)
        else:
            take_over(config, lambda: size_blocks(cls, config))

    if size_blocks.__module__ != __name__:
        platform.update_block_size_for_backend = classmethod(after_loading)


def leave(reason: str) -> None:
    LOG.warning("kernfit leaves the model to vLLM: %s", reason)
