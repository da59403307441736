"""What a template means: `launch()` run by Python, and its kernels as plain Triton."""

import ast
import hashlib
import importlib.util
from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from . import plain

CONSTANTS = ("dtype", "wider", "pair", "flag", "level", "mode")
OPTIONS = ("name", "num_warps")


def run(template, block, arguments, folder):
    """The output of one call. `block` is the heuristic of the family's knob."""
    x = arguments["x"]
    (rows, cols), (depth, pair) = x.shape, arguments["u"].shape
    dtype = getattr(tl, str(x.dtype).removeprefix("torch."))
    names = arguments | dict(rows=rows, cols=cols, depth=depth, pair=pair, dtype=dtype)
    names["area"], names["wider"] = rows * cols, (
        tl.float32 if dtype.is_fp16() else dtype
    )
    names["y"] = y = x.new_zeros(rows, cols)

    def scratch(*shape, dtype):
        return x.new_zeros(
            shape, dtype=getattr(torch, dtype.codegen_name().split(".")[-1])
        )

    functions = {it.name: it for it in ast.parse(template).body}
    launch = ast.Module(functions.pop("launch").body, [])
    given = {it: getattr(tl, it) for it in plain.DTYPES}
    given |= {it: Kernel(it, functions, names, folder) for it in functions}
    given |= dict(
        scratch=scratch, cdiv=triton.cdiv, next_power_of_2=triton.next_power_of_2
    )
    names["BLOCK"] = eval(block, given, names)
    exec(compile(launch, "launch", "exec"), given, names)
    return y


@dataclass
class Kernel:
    name: str
    functions: dict
    names: dict  # as `launch()` has them at this moment
    folder: object

    def __getitem__(self, programs):
        return lambda **keywords: self.launch(programs, keywords)

    def launch(self, programs, keywords):
        names = self.names | {k: it for k, it in keywords.items() if k not in OPTIONS}
        tensors = {k: it for k, it in names.items() if isinstance(it, torch.Tensor)}
        constants = [it for it in names if it in CONSTANTS or it.isupper()]
        numbers = [it for it in names if it not in tensors and it not in constants]
        ranks = {name: it.dim() for name, it in tensors.items()}
        text = plain.module(self.functions, self.name, ranks, numbers, constants)
        args = [part for it in tensors.values() for part in (it, *it.stride())]
        args += [names[it] for it in (*numbers, *constants)]
        getattr(_imported(text, self.folder), self.name)[(programs,)](*args)


@cache
def _imported(text, folder):
    path = folder / f"plain_{hashlib.sha256(text.encode()).hexdigest()[:16]}.py"
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
