"""Projects that were written for version 0.1.0 generate and verify unchanged.

`built_in`, `rmsnorm` and `swiglu` under stored/ are that version's config, example and
documented family, and are never edited. `gram` uses each of its shared templates; only
its imports of undocumented modules follow today's names.
"""

import json
import shutil
from pathlib import Path

import pytest
from generating import committed_generics, kernfit

from kernfit.config.reader import load_config
from kernfit.config.records import read_records
from kernfit.emit.render import fixed_knobs, host_scope
from kernfit.harness.jobs import find_jobs
from kernfit.verify.checking import check

STORED = Path(__file__).with_name("stored")


def generated(name, tmp_path):
    """The config of a copy, for which `gen` had nothing to warn of."""
    config = shutil.copytree(STORED / name, tmp_path / name) / "kernels.toml"
    with committed_generics():
        status, _, err = kernfit("gen", "--config", config)
    assert (status, err) == (0, "")
    return config


def by_first_name(config):
    """As that version called them, and as tuning records still do."""
    variants = load_config(config).select()
    return {f"{it.source.name}/{it.key or it.name}": it for it in variants}


def assert_verified(jobs):
    assert jobs
    for job in jobs:
        report = check(job)
        assert report.calls and not report.problems, (job, report.problems)


@pytest.mark.parametrize("name", ["rmsnorm", "swiglu", "gram"])
def test_a_users_family(name, tmp_path):
    assert_verified(find_jobs(generated(name, tmp_path)))


@pytest.mark.host
def test_the_config_that_init_wrote_for_a_model(tmp_path):
    config = generated("qwen3_5", tmp_path)
    variants = by_first_name(config)
    assert list(variants) == (STORED / "qwen3_5/variants.txt").read_text().split()
    assert {it.label for it in find_jobs(config)} == {
        it.label for it in variants.values()
    }
    assert max(len(it.name) for it in variants.values()) < 60


def test_the_config_and_its_records(tmp_path):
    config = generated("built_in", tmp_path)
    variants = by_first_name(config)
    labels = (STORED / "built_in/variants.txt").read_text().split()
    assert [it for it in variants if it in labels] == labels
    assert all(variants[it].generic for it in variants.keys() - set(labels))

    tuned = {it.label: it for it in find_jobs(config) if it.architecture}
    applied = []
    for path in sorted(config.parent.glob("tuning/sm_90/*.json")):
        stored = (STORED / "built_in" / path.relative_to(config.parent)).read_bytes()
        assert path.read_bytes() == stored
        assert read_records(path) == json.loads(stored)["variants"]
        for name, record in read_records(path).items():
            variant, knobs = variants[f"{path.stem}/{name}"], record["knobs"]
            scope, _ = host_scope(variant, knobs)
            assert knobs.items() <= fixed_knobs(variant, scope).items()
            applied += [f"{variant.label}@sm_90"] * bool(knobs)
    assert sorted(tuned) == sorted(applied)
    module = config.parent / "generated/solve_tril/fp32_h32_bt16__sm_90.py"
    assert "maxnreg=64" in module.read_text()
    assert_verified(
        [tuned[applied[0]], tuned["solve_tril/fp32_h4_bt64_diagonal_blocks@sm_90"]]
    )
