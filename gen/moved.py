"""The names that the first release had, for programs that still import them."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_FOLDERS = {
    "capture": "inferring kinds",
    "config": "appending entries layouts listing naming records request spelling"
    " targets variants",
    "emit": "entry_point formatting package render samples table writer",
    "family": "jinja",
    "harness": "cases loading memory running sampling timing trial workers",
}
_RUNTIME_FOLDERS = {
    "dispatch": "dispatcher explain fingerprints recording slabs steering variants warmup",
    "launch": "card compiler launcher plan races threads",
    "pytorch": "gradients library",
    "interpreter": "interpreted mend",
}
RUNTIME = {name: it for it, names in _RUNTIME_FOLDERS.items() for name in names.split()}
MODULES = {
    f"kernfit.{name}": f"kernfit.{folder}.{name}"
    for folder, names in _FOLDERS.items()
    for name in names.split()
} | {
    "kernfit.families": "kernfit.family.loading",
    **{
        f"kernfit.specialize.{it}": f"kernfit.specialize.linking.{it}"
        for it in ("arguments", "definitions", "link")
    },
    "kernfit.verify.jobs": "kernfit.harness.jobs",
}
MODULES |= {
    f"kernfit.{copy}._shared.{name}": f"kernfit.{copy}._shared.{folder}.{name}"
    for copy in ("kernels", "templates")
    for name, folder in RUNTIME.items()
}


class Finder(MetaPathFinder, Loader):
    """Importing an old name gives the very module that has the new one."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])


def found_in(*modules: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module whose names went to these."""

    def find(name: str) -> Any:
        for it in () if name.startswith("_") else modules:
            if importlib.util.find_spec(f"{it.rpartition('.')[0]}.{name}"):
                break  # a module of the package, which `it` may itself import
            value = vars(importlib.import_module(it)).get(name)
            if value is not None and not isinstance(value, ModuleType):
                return value
        raise AttributeError(name)

    return find
