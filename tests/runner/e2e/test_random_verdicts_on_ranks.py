"""The random suites of unit/test_random_verdicts.py, with real frameworks on real ranks."""

import shutil

import pytest
from harness import FIXTURES
from random_suites import model
from random_suites.scenarios import draw_scenario

CASES, FIRST_SEED = 200, 10_000


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """One folder for all cases, so that they share a build."""
    return shutil.copytree(FIXTURES / "random_suite", tmp_path_factory.mktemp("random") / "source")


def read_journals(folder, scenario):
    return {
        suite.name: {
            (path.name.partition("-")[0], int(path.name.partition("-")[2])): path.read_text().split()
            for path in (folder / suite.name).iterdir()
        }
        for suite in scenario.suites
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + CASES))
def test_the_verdict_is_one_that_the_model_allows(gpumatrix, source, tmp_path, seed):
    scenario, out, manifest = draw_scenario(seed), tmp_path / "results", (source / "build.toml").read_text()
    for suite in scenario.suites:
        (tmp_path / suite.name).mkdir()
        manifest += suite.as_toml({"JOURNAL": str(tmp_path / suite.name)})
    (source / "gpumatrix.toml").write_text(manifest)
    results, after_first = [], None
    for arguments in scenario.commands(out):
        started = gpumatrix.start("run", "s", "--runtime", "host", "--jobs", 3, *arguments, cwd=source)
        (tmp_path / "pid").write_text(str(started.process.pid))
        results.append(started.finish())
        after_first = after_first or read_journals(tmp_path, scenario)
    results.append(gpumatrix("report", out, "--out", tmp_path / "report"))
    journals, codes = (after_first, read_journals(tmp_path, scenario)), [result.code for result in results]
    print(scenario, journals[1], *results, sep="\n")
    assert set(codes) <= {0, 1, 2, 3, 143}
    model.check(scenario, journals, codes[:-1], codes[-1])
