"""Which of the mixers' calls a config has no entry for."""

from unittest import mock

from generating import kernfit

from kernfit.config.reader import load_config
from kernfit.kernels._shared.dispatch.dispatcher import Dispatcher
from kernfit.templates._shared.assumptions import broken


def noting_calls(calls, run=True):
    """Meanwhile `calls` gets the family and the facts of each. Kernels need not `run`."""
    stock = Dispatcher.__call__

    def noting(self, tensors, options, found=None):
        call = self.inspect(self.readable(tensors), options)
        calls.append((self.name, call.facts))
        if run:
            return stock(self, tensors, options, found)
        tensors[-1].zero_()  # `out`
        return call.results, call.facts

    return mock.patch.object(Dispatcher, "__call__", noting)


def entries_for(folder, *options):
    path = folder / "kernels.toml"
    outcome = kernfit(
        "init", "--config", path, "--model", folder, "--engine", "vllm", *options
    )
    assert outcome.status == 0, outcome.err
    return path


def unserved(calls, config):
    """For each kind of such a call, why the nearest variant does not take it."""
    assert calls
    variants = {it.name: them for it, them in load_config(config).variants.items()}
    reasons = set()
    for family, facts in calls:
        specialized = [it for it in variants[family] if not it.generic]
        faults = [list(broken(it.assumptions, facts)) for it in specialized]
        if all(faults):
            reasons.add(str(min(faults, key=len)))
    return sorted(reasons)
