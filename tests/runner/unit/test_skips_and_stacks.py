"""Every report shows what was skipped and why, and puts stacks under the test that they belong to."""

import re
from pathlib import Path
from xml.etree.ElementTree import fromstring

import pytest
from scripted import ScriptedRun, Suite

from gpumatrix.reports import html, junit
from gpumatrix.reports.github import step_summary
from gpumatrix.reports.terminal.summary import summarise
from gpumatrix.results import Case, Failure, LaunchResult, Record, Source, StackGroup
from gpumatrix.results.history import RunHistory
from gpumatrix.results.history.store import LaunchKey

REPORTS = {
    "terminal": lambda record: "\n".join(text for text, _ in summarise([record], {"s": Path("out")})),
    "github": lambda record: "".join(step_summary.blocks([record], None)),
    "html": lambda record: html.render([record]),
}


def record_of(status, **fields):
    return Record("s", status, started=1, launches=[LaunchResult("a", 2, status, started=1, **fields)])


def test_the_summary_leads_with_a_new_skip_once(tmp_path, monkeypatch, capsys):
    run = ScriptedRun(tmp_path, monkeypatch, capsys)
    shown = []
    for does in ("passes", "skips", "skips", "passes", "skips"):
        result = run('gtest = "suite"', suite=Suite({"S.a": "passes", "S.old": "skips", "S.new": does}))
        assert result.code == 0
        shown.append(re.findall(r"Skipped [^:]*|S\.(?:old|new)", result.stdout))
    new = ["Skipped 1 test that passed last time", "S.new", "Skipped 1 other test", "S.old"]
    old = ["Skipped 1 test", "S.old"]
    assert shown == [old, new, ["Skipped 2 tests", "S.old", "S.new"], old, new]


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_file_that_skips_stands_for_its_tests_that_passed_last_time(tmp_path, monkeypatch, is_whole):
    monkeypatch.setenv("GPUMATRIX_CACHE", str(tmp_path))
    history, place = RunHistory("p"), LaunchKey("s", "a", "cpu")

    def new_skips(**outcomes):
        cases = [Case(name, outcome) for outcome, names in outcomes.items() for name in names]
        result = history.with_new_skips(place, LaunchResult("a", 1, "passed", cases=cases))
        history.add(place, Source(), result, is_whole)
        history.save()
        return {case.name: case.passed_last_time for case in result.cases if case.passed_last_time}

    new_skips(passed=["a.py::one", "a.py::two", "a.py2::gone", "pkg/b.py::one", "c.py::one"], failed=["d.py::one"])
    files = ["a.py", "pkg", "d.py", "e.py"]
    assert new_skips(skipped=files) == {"a.py": 2, "pkg": 1}
    assert new_skips(skipped=[*files, "c.py"]) == ({} if is_whole else {"c.py": 1})


@pytest.mark.parametrize("report", ["terminal", "github"])
@pytest.mark.parametrize("reasons", [1, 100_000])
def test_many_skips_take_few_lines_and_hide_no_new_one(report, reasons):
    cases = [Case(f"old{number}", "skipped", message=f"why {number % reasons}") for number in range(100_000)]
    cases.append(Case("newcomer", "skipped", message="no module", passed_last_time=1))
    text = REPORTS[report](record_of("passed", cases=cases))
    assert len(text) < 1500 and text.index("no module") < text.index("newcomer") < text.index("100000 other tests")


def failed_with(failures, stopped):
    """Each of the `stopped` failures has stacks, which are named after its test."""
    stacks = [StackGroup([0], f"frames-of-{each.test[len('test-') :]}", attempt=each.attempt) for each in stopped]
    cases = [Case(each.test, "failed") for each in failures]
    return record_of("failed", cause=failures[0].cause, failures=failures, stacks=stacks, cases=cases)


def failure(cause, test, attempt):
    return Failure(cause, "no", 0, f"test-{test}", attempt=attempt)


HANGS = [failure("hang", number, number) for number in range(20, 32)]
STRANDED = failure("assertion", 2, 1)
RECORDS = {
    "after five others": failed_with([*(failure("exit", n, n) for n in range(1, 6)), HANGS[0]], HANGS[:1]),
    "more than are shown": failed_with(HANGS, HANGS),
    "in one attempt": failed_with([failure("assertion", 1, 20), HANGS[0], failure("exit", 3, 21)], HANGS[:1]),
    "stranded": failed_with([failure("assertion", 1, 1), STRANDED, failure("assertion", 3, 2)], [STRANDED]),
}


@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_stacks_are_shown_under_their_own_test(record):
    texts = [render(record) for render in REPORTS.values()]
    cases = fromstring(junit.render([record])).iter("testcase")
    texts.append("".join(f"{case.get('name')} {case[0].text} " for case in cases))
    for text in texts:
        assert "frames-of" in text
        for stack in re.finditer(r"frames-of-(\d+)", text):
            assert re.findall(r"test-(\d+)", text[: stack.start()])[-1] == stack[1], text
