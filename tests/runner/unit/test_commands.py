"""How a plain command is run, and what its output is taken to say."""

import subprocess

import pytest
from made_up_ranks import stream_of
from test_verdict import judge, state_of

from gpumatrix.frameworks import FRAMEWORKS
from gpumatrix.supervisor.output.logs import Log
from gpumatrix.supervisor.scrubber import Scrubber
from gpumatrix.supervisor.shell import bash_command


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("(exit 5) | cat", 5),
        ("(exit 5) | cat && echo done | cat", 5),
        ("(exit 3)\necho finished", 3),
        ("false | true; true", 1),
        ("for n in 4 0; do (exit $n); done", 4),
        ("yes | head -n 1", 141),
        ("head -n 1 < <(yes)", 0),
        ("set +o pipefail; yes | head -n 1", 0),
        ("false || true", 0),
        ("set +e; false; true", 0),
        ("if false | true; then exit 1; fi", 0),
        ("sh -c 'kill -KILL $$'", -9),  # bash replaces itself with a lone program, so its signal is seen
    ],
)
def test_a_command_fails_with_its_first_part_that_does(command, status):
    assert subprocess.run(bash_command(command), capture_output=True).returncode == status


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
        ("\x1b[32m[==========] \x1b[mRunning 1 test from 1 test suite.\n", "exit"),
        (PYTEST_BEGINS + "\x1b[32m===== \x1b[1m1 passed\x1b[0m\x1b[32m in 0.01s\x1b[0m\x1b[32m =====\n", None),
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
    log = Log(str(tmp_path / "log"), command.watched, Scrubber(), on_seen, command.counters)
    for line in output.splitlines(keepends=True):
        log.write(line.encode())
    log.close()
    events += [{"event": "rank-ended", "rank": 0, "status": 0}, {"event": "launcher-ended", "status": 0}]
    events.append({"event": "log", "rank": 0, "file": "log", "tail": "", "counts": log.counts})
    result = judge(state_of("command", 1, stream_of(events)))
    assert (result.cause, result.reason) == (
        cause,
        None if cause else "only its exit status was seen, and no tests were counted",
    )
