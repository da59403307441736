"""Imports a generated package from its folder, whatever it is called."""

import functools
import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from kernfit.family.loading import Source


class Package:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.name = f"kernfit_{hashlib.sha256(bytes(self.folder)).hexdigest()[:12]}"
        spec = importlib.util.spec_from_file_location(
            self.name, self.folder / "__init__.py"
        )
        assert spec is not None and spec.loader is not None
        sys.modules[self.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[self.name])
        self._runtime = {
            it.stem: ".".join(it.relative_to(self.folder).with_suffix("").parts)
            for it in self.folder.glob("_shared/**/*.py")
        }

    def module(self, name: str) -> Any:
        return importlib.import_module(f".{name}", self.name)

    def runtime(self, name: str) -> Any:
        """A module of the runtime, whichever of its folders that is in."""
        return self.module(self._runtime[name])

    def dispatcher(self, source: Source) -> Any:
        operation = self.module(f"{source.folder.name}.op").OPERATION
        return (
            operation.backward.dispatcher if source.is_backward else operation.forward
        )

    def function(self, family: str) -> Any:
        return getattr(self.module(f"{family}.op"), family)


load_package = functools.cache(Package)
