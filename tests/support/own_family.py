"""A user's own family, written from a few strings."""

from generating import Project

from kernfit.harness.jobs import find_jobs
from kernfit.harness.loading import load_package
from kernfit.verify.checking import check

FAMILY = """from kernfit.spec import *

FAMILY = Family("a test", [Dtype("dtype", "of all", ("float32",)), {}], {{"float32": 1e-5}})
"""


class Own(Project):
    """A project whose only family is `own`."""

    def __init__(self, folder, declarations, kernels, reference, entries=""):
        super().__init__(folder, f'families = ["own"]\n{entries}')
        self.family = folder / "templates" / "own"
        self.family.mkdir(parents=True)
        (self.family / "family.py").write_text(FAMILY.format(declarations))
        (self.family / "kernels.py.jinja").write_text(kernels)
        (self.family / "reference.py").write_text(reference)

    def ops(self):
        self.generated()
        return load_package(self.out).module("ops")

    def problems(self):
        """What `verify` finds."""
        self.generated()
        return [it for job in find_jobs(self.config) for it in check(job).problems]
