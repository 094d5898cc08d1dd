"""A run of some launches loses nothing of the others, in its own folder or in `report`."""

import re
from urllib.parse import unquote

import pytest

MANIFEST = """
    suites.s.launches = [
      { name = "red", command = "mkdir {out}/more; printf %s $WORD; test $WORD = mended" },
      { name = "green", command = "printf %s $WORD" },
    ]
"""


@pytest.fixture
def folder(project):
    return project(MANIFEST)


@pytest.fixture
def run(gpumatrix, folder):
    def run(word, out, *options):
        return gpumatrix("run", "s", "--runtime", "host", "--out", out, f"--env=WORD={word}", *options, cwd=folder)

    return run


@pytest.fixture
def report(gpumatrix, folder):
    """Gives the exit code, and what each launch's link to its log leads to."""

    def report(*folders):
        result = gpumatrix("report", *folders, "--expect", "s", "--out", "merged", cwd=folder)
        links = re.findall(r'href="([^"]*/(\w+)/rank-0\.log)"', (result.out / "report.html").read_text())
        assert ("<error" in (result.out / "junit.xml").read_text()) == bool(result.code)
        return result.code, {launch: (result.out / unquote(link)).read_text() for link, launch in links}

    return report


def test_report_takes_each_launch_from_the_last_folder_that_ran_it(run, report):
    run("first", "a", "--only", "red")
    run("second", "deep/b", "--only", "green")
    assert report("a", "deep") == (1, {"red": "first", "green": "second"})
    run("mended", "c", "--only", "red")
    assert report("c", "a", "deep") == (0, {"red": "mended", "green": "second"})


def test_a_partial_run_keeps_the_other_logs_and_reports_only_on_itself(run, report):
    assert run("first", "out").code == 1
    result = run("second", "out", "--only", "green")
    session = result.out / "s"
    assert result.code == 0 and list(result.launches("s")) == ["green"] and " red " not in result.stdout, result
    assert "s.red" not in (session / "junit.xml").read_text()
    assert [(session / name / "rank-0.log").read_text() for name in ("red", "green")] == ["first", "second"]
    assert report("out") == (1, {"red": "first", "green": "second"})
    assert run("third", "out", "--build-only").code == 0
    assert report("out") == (1, {"red": "first", "green": "second"})
    assert run("mended", "out", "--only", "red").code == 0
    assert report("out") == (0, {"red": "mended", "green": "second"})
    assert run("last", "out").code == 1
    assert {path.name for path in session.iterdir() if path.is_dir()} == {"red", "green"}


@pytest.mark.slow
def test_repeating_one_launch_does_not_fill_the_folder(run, report):
    run("first", "out")
    for word in ("second", "third", "mended", "mended"):
        result = run(word, "out", "--only", "red")
    assert len(list(result.out.glob("s/earlier@*"))) == 1
    assert report("out") == (0, {"red": "mended", "green": "first"})
