import torch


def reference(gate, up, *, activation="silu"):
    return getattr(torch.nn.functional, activation)(gate) * up
