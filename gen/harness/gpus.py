"""Describes a worker's GPU. torch is imported only when a function is called."""

from pathlib import Path
from typing import Any

from kernfit.harness.loading import load_package


def gpu_here(package: Path) -> Any:
    import torch

    return load_package(package).runtime("gpu").gpu_of(torch.device("cuda", 0))


def describe_gpu(package: Path) -> dict[str, Any]:
    import torch
    import triton

    return {
        **vars(gpu_here(package)),
        "cuda_capability": gpu_here(package).cuda_capability,
        "card": torch.cuda.get_device_name(0),
        "triton": triton.__version__,
    }
