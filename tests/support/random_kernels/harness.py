"""Generates a template's variants, and compares each with plain Triton."""

import importlib
import itertools
import shutil
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import numpy as np
import tomlkit
import torch
import triton.language as tl
from generating import Project

from kernfit.harness.loading import load_package

from . import calls, oracle, programs


@dataclass(frozen=True)
class Probe:
    template: str
    entries: list[dict]
    calls: list[calls.Call]
    block: str = "8"

    def __str__(self):
        about = [f"BLOCK = {self.block}", *map(str, [*self.entries, *self.calls])]
        return "\n".join([*(f"# {it}" for it in about), self.template])


def probe(random):
    some = [calls.call(random) for _ in range(2)]
    entries = [calls.entry(random, *it) for it in zip(some, (0.9, 0.25), strict=True)]
    return Probe(programs.template(random), entries, some, random.choice(calls.BLOCKS))


class Fault(NamedTuple):
    kind: str
    message: str


class Bench:
    """One package, in which each probe takes the place of the last."""

    def __init__(self, folder):
        self.project, self.numbers = Project(folder), itertools.count()

    def generate(self, probe):
        """The names of the variants. Raises if it is refused."""
        self.name = name = f"probe{next(self.numbers)}"
        family = self.project.folder / "templates" / name
        shutil.rmtree(family.parent, ignore_errors=True)
        family.mkdir(parents=True)
        (family / "family.py").write_text(calls.FAMILY.format(block=probe.block))
        (family / "kernels.py.jinja").write_text(probe.template)
        entries = {name: probe.entries} if probe.entries else {}
        self.project.configure(tomlkit.dumps({"families": [name], **entries}))
        outcome = self.project.gen()
        if outcome.status:
            raise ValueError(outcome.err)
        importlib.invalidate_caches()
        self.package = load_package(self.project.out)
        return [it.name for it in self.package.module(f"{name}.table").VARIANTS]

    def run(self, variant, arguments):
        with self.package.runtime("steering").force(self.name, variant):
            return self.package.function(self.name)(**arguments)

    def meaning(self, probe, arguments):
        importlib.import_module("kernfit.kernels.ops")  # which mends the interpreter
        with np.errstate(all="ignore"):
            return oracle.run(
                probe.template, probe.block, arguments, self.project.folder
            )

    def fault(self, probe):
        """The first way in which a variant differs. Raises if plain Triton does."""
        expected = {it: traced(it, self.meaning, probe) for it in probe.calls}
        try:
            variants = self.generate(probe)
        except Exception as problem:
            return Fault("refused", f"{type(problem).__name__}: {problem}")
        for variant in variants:
            served = False
            for call in probe.calls:
                where = f"{variant} with {call}"
                try:
                    found = traced(call, self.run, variant)
                except Exception as problem:
                    if str(problem).startswith("cannot force"):
                        continue
                    return Fault("raises", f"{where}: {problem!r}")
                served = True
                for right, wrong in itertools.zip_longest(expected[call], found):
                    if right != wrong:
                        lines = f"{where}\nexpected {right}\nfound    {wrong}"
                        return Fault("differs", lines)
            if not served:
                return Fault("unused", f"{variant} serves none of the calls")


def traced(call, function, subject):
    """All that a call prints, with types and shapes, and then all that is in memory."""
    trace, arguments = [], call.arguments()

    def record(label, value):
        if not isinstance(value, tl.tensor):
            value = tl.where(True, value, value)
        shape = [int(it) for it in value.shape]
        data = value.to(tl.float64) if value.dtype.is_floating() else value
        trace.append(
            f"{label}: {value.dtype}{shape} {data.handle.data.ravel().tolist()}"
        )

    with mock.patch.object(tl, "device_print", record):
        y = function(subject, arguments)
    # As text, a NaN equals a NaN, and -0.0 differs from 0.0.
    trace += [f"y: {y.dtype} {y.tolist()}", f"z: {arguments['z'].tolist()}"]
    for name, it in arguments.items():
        if isinstance(it, torch.Tensor):
            trace.append(f"storage of {name}: {hash(_storage(it))}")
    return trace


def _storage(tensor):
    whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return whole.numpy().tobytes()
