"""Does one job, in a process that is set up to interpret or to compile."""

from kernfit.harness.cases import why_no_case
from kernfit.harness.jobs import Job, Report


def check(job: Job) -> Report:
    if job.unlisted:
        return Report(
            ["is in no row of its table, so it never runs; run `kernfit gen`"]
        )
    if not job.cases():
        variant = job.row().variant
        return Report([why_no_case(variant.source.spec, variant.assumptions)])

    # Imported here, so that a worker's environment is set before Triton reads it.
    from kernfit.verify.subject import Subject

    subject, report = Subject(job), Report()
    if job.target:
        from kernfit.verify.compiling import check_compiles

        check_compiles(subject, report)
    else:
        from kernfit.verify.guards import check_guards
        from kernfit.verify.values import check_values

        check_values(subject, report)
        if subject.assumptions and not job.architecture:
            check_guards(subject, report)
    report.notes = list(dict.fromkeys(report.notes))
    return report
