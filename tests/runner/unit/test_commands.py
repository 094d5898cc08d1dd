"""How a plain command is run, and what its output is taken to say."""

import subprocess

import pytest
from test_verdict import history_of, stream_of

from gpumatrix.frameworks import FRAMEWORKS
from gpumatrix.supervisor.logs import Log
from gpumatrix.supervisor.shell import for_bash
from gpumatrix.verdict import judge


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("(exit 5) | cat", 5),
        ("(exit 5) | cat && echo done | cat", 5),
        ("cd /; true | cat &&\n (exit 6) |\n cat && true\n", 6),
        ("for n in 1 2; do true; done && (exit 7) | cat && true # && a comment", 7),
        ("yes | head -n 1 && yes | head -n 1", 0),
        ("if false | true && true; then true; else false; fi", 0),
        ("[[ a && b ]] && (( 1 && 2 )) && test 'a && b' = \"a && b\" | cat", 0),
        ("test $(false | true && echo x) = x | cat", 0),
        ("! false | false && true", 0),
        ("false | true; true", 0),
        ("false | true && false || true", 0),
        ("cat <<END | grep -x 'a && b'\na && b\nEND", 0),
    ],
)
def test_a_failure_in_a_pipeline_that_decides_the_status_counts(command, status):
    assert subprocess.run(["bash", "-c", for_bash(command)], capture_output=True).returncode == status


RULE = "-" * 70
GTEST_BEGINS = "[==========] Running 2 tests from 1 test suite.\n"
GTEST_ENDS = "[==========] 2 tests from 1 test suite ran. (0 ms total)\n[  PASSED  ] 2 tests.\n"
PYTEST_BEGINS = "===== test session starts =====\n"
CTEST = "100% tests passed, 0 tests failed out of {}\n\nThe following tests did not run:\n\t  2 - gpu (Skipped)\n"


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("anything\n", None),
        (GTEST_BEGINS + GTEST_ENDS, None),
        (GTEST_BEGINS + GTEST_BEGINS + GTEST_ENDS, "exit"),
        (PYTEST_BEGINS, "exit"),
        (PYTEST_BEGINS + "===== 2 passed, 3 skipped, 2 subtests passed in 61.07s (0:01:01) =====\n", None),
        (CTEST.format(1), "nothing-ran"),
        (CTEST.format(2), None),
        (f"ss\n{RULE}\nRan 2 tests in 0.000s\n\nOK (skipped=2)\n", "nothing-ran"),
        (f"s.\n{RULE}\nRan 2 tests in 0.000s\n\nOK (skipped=1)\n", None),
        (f".ss\n{RULE}\nRan 2 tests in 0.000s\n\nOK (skipped=2)\n", None),  # two subtests of one test
    ],
)
def test_what_a_test_runner_says_of_itself(tmp_path, output, cause):
    events = [{"event": "rank-started", "rank": 0}]

    def on_seen(name, line):
        events.append({"event": "seen", "name": name, "rank": 0, "line": line})

    command = FRAMEWORKS["command"]
    log = Log(str(tmp_path / "log"), command.watched, [], on_seen, command.tallies)
    for line in output.splitlines(keepends=True):
        log.write(line.encode())
    log.close()
    events += [{"event": "rank-ended", "rank": 0, "status": 0}, {"event": "launcher-ended", "status": 0}]
    events.append({"event": "log", "rank": 0, "file": "log", "tail": "", "counts": log.counts})
    result = judge(history_of("command", 1, stream_of(events)))
    assert (result.cause, result.reason) == (
        cause,
        None if cause else "only its exit status was seen, and no tests were counted",
    )
