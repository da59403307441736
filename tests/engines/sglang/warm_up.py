"""Triton's interpreter rewrites a kernel at its first launch, which is slow. A fork inherits the result."""

import torch

from kernfit import ops


def launch_each_kernel():
    def ones(*shape):
        return torch.ones(shape, dtype=torch.bfloat16)

    batch = {
        "cu_seqlens": torch.tensor([0, 70, 74], dtype=torch.int32),
        "slots": torch.arange(2, dtype=torch.int32),
    }
    x, z, gate, weight = ones(1, 74, 96), ones(1, 74, 32), ones(1, 74, 1), ones(96, 4)
    one, norm = torch.ones(1), ones(32)
    delta, ssd = ops.delta_cache(2, 1, 1, 32, 32), ops.ssd_cache(2, 1, 1, 32, 32)
    tokens = x, z[:, :, None], gate, gate
    ops.gated_delta_mixer(
        *tokens, weight, one, one, norm, key_heads=1, cache=delta, **batch
    )
    ops.ssd_mixer(
        x, z, gate, weight, None, -one, one, one, norm, groups=1, cache=ssd, **batch
    )
