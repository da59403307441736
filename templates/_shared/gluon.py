"""Gluon as templates see it: under the names of Triton 3.9, on 3.6 to 3.9.

Triton cannot interpret Gluon. There these modules are empty, until `kernfit verify` fills them.
"""

import functools
import pkgutil
from types import ModuleType
from typing import Any

import triton

from .private_triton import GLUON, async_atomic_add, interpreting


def _module(role: str) -> Any:
    name, renamed = GLUON[role]
    module = ModuleType(name)
    if not interpreting():
        own = vars(pkgutil.resolve_name(name))
        vars(module).update({new: own[old] for new, old in renamed if old in own} | own)
    return module


def _modelled(function: Any = None, **options: Any) -> Any:
    if function is None:
        return functools.partial(_modelled, **options)
    kernel = triton.jit(function, **options)
    kernel.is_modelled = True
    return kernel


gluon, gl, hopper, smem = map(_module, ("gluon", "gl", "hopper", "smem"))
mbarrier, cpasync, tma = map(_module, ("mbarrier", "cpasync", "tma"))
vars(gluon).setdefault("jit", _modelled)
vars(tma).setdefault("async_atomic_add", async_atomic_add)
