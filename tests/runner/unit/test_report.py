"""`gpumatrix report`."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from harness import Gpumatrix

from gpumatrix import cli

MANIFEST = """
[suites]
good.launches = [{ name = "a", command = "echo fine" }]
bad.launches = [{ name = "a", command = "echo broken; exit 1" }]
huge.launches = [{ name = "a", command = "true", host-memory = 999999999 }]
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    (folder / "gpumatrix.toml").write_text(MANIFEST)
    result = Gpumatrix(folder)("run", "*", "--runtime", "host")
    assert result.code == 1, result
    return result.out


@pytest.fixture
def place(results, tmp_path):
    """Copies a session's results to somewhere under in/, with changes to its record."""

    def copy(name, where="job", **changes):
        folder = shutil.copytree(results / name, tmp_path / "in" / where / name)
        (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | changes))
        return folder

    return copy


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    """Gives the exit code, the output and the page. junit.xml must agree with the exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)

    def run(*arguments):
        code = cli.execute(["report", "in", *arguments, "--out", "out"])
        junit = ElementTree.parse("out/junit.xml")
        assert bool(junit.findall(".//failure") + junit.findall(".//error")) == bool(code)
        return code, "".join(capsys.readouterr()), (tmp_path / "out/report.html").read_text()

    return run


def test_green_sessions_at_any_depth_pass(place, report):
    (place("good", "deep/er") / "a/run.json").write_text("a test's own output")
    place("good", "other", session="two words")
    code, output, _ = report("in/deep", "--expect", "good, two words", "--expect", "")
    assert code == 0 and "2 sessions: 2 passed" in output
    assert [each.get("name") for each in ElementTree.parse("out/junit.xml").getroot()] == ["good.a", "two words.a"]


@pytest.mark.parametrize(("name", "line"), [("bad", "bad: failed: a: exit"), ("huge", "huge: incomplete: a: needs")])
def test_one_red_session_fails_it(place, report, name, line):
    place("good"), place(name)
    code, output, _ = report()
    assert code == 1 and line in output


def test_a_session_that_was_allowed_to_run_nothing_does_not(place, report):
    place("good"), place("huge", exit_code=0)
    code, output, _ = report()
    assert code == 0 and "1 skipped, 1 passed" in output


def test_a_missing_session_fails_it_in_every_report(place, report):
    place("good")
    code, output, page = report("--expect", "good,gone")
    assert code == 1 and "gone: no run.json" in output and "no run.json of it was found" in page


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        (lambda path: path.write_text(path.read_text()[:200]), "cut off"),
        (lambda path: path.write_text('{"format": 99}'), "upgrade gpumatrix"),
        (lambda path: path.write_text('{"format": 1, "session": "s", "verdict": "passed", "started": NaN}'), "again"),
        (lambda path: path.unlink(), "was killed"),
    ],
)
def test_an_unreadable_session_fails_it_and_the_rest_is_still_merged(place, report, damage, why):
    place("good")
    damage(place("good", "damaged") / "run.json")
    code, output, _ = report()
    assert code == 1 and "in/damaged/good: " in output and why in output and "good: passed" in output


def test_finding_nothing_fails_it(report, tmp_path):
    code, output, _ = report()
    assert code == 1 and "in: cannot be searched" in output
    (tmp_path / "in").mkdir()
    code, output, _ = report()
    assert code == 1 and "no run.json was found" in output


@pytest.mark.parametrize(("first", "second", "expected"), [("bad", "good", 0), ("good", "bad", 1)])
def test_the_later_attempt_counts(place, report, first, second, expected):
    place(first, "attempt-9", session="s", started=1000)
    place(second, "attempt-10", session="s", started=2000)
    code, _, page = report()
    assert code == expected and "replaces an earlier run" in page and "attempt-9" not in page


def test_an_attempt_of_repro_does_not_replace_the_run(place, report):
    place("bad", ".", session="s", started=1000)
    place("good", "repro", session="s", started=2000)
    code, output, _ = report()
    assert code == 1 and "s: failed" in output


def test_only_logs_that_came_along_are_linked(place, report):
    (place("good") / "a/rank-0.log").unlink()
    place("bad")
    _, _, page = report()
    assert 'href="../in/job/bad/a/rank-0.log"' in page and "good/a/rank-0.log" not in page
