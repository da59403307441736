"""An operation under autograd and `torch.compile`."""
