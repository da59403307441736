"""The GPU at hand, as a worker sees it. torch is imported only once one asks."""

from pathlib import Path
from typing import Any

from kernfit.harness.loading import load_package


def card(package: Path) -> Any:
    import torch

    return load_package(package).runtime("card").card_of(torch.device("cuda", 0))


def describe_card(package: Path) -> dict[str, Any]:
    import torch
    import triton

    return {
        **vars(card(package)),
        "cuda_capability": card(package).cuda_capability,
        "card": torch.cuda.get_device_name(0),
        "triton": triton.__version__,
    }
