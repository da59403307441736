"""Every module of the committed package, checked as `kernfit verify` checks it."""

import pytest
from conftest import ROOT

from kernfit.harness.jobs import find_jobs
from kernfit.verify.checking import check

JOBS = find_jobs(ROOT / "kernels.toml")


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_variant(job):
    report = check(job)
    assert not report.problems, "\n".join(report.problems)
    assert report.calls, f"nothing ran: {report.notes}"
    if not job.architecture:
        assert report.guards == len(job.row().variant.assumptions)
