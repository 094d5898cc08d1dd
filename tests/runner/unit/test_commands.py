"""How a plain command is run, and what its output is taken to say."""

import subprocess

import pytest
from test_verdict import history_of, stream_of

from gpumatrix.frameworks import FRAMEWORKS
from gpumatrix.supervisor.output.logs import Log
from gpumatrix.supervisor.scrubber import Scrubber
from gpumatrix.supervisor.shell import for_bash
from gpumatrix.verdict import judge


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("(exit 5) | cat", 5),
        ("(exit 5) | cat && echo done | cat", 5),
        ("cd /; true | cat &&\n (exit 6) |\n cat && true\n", 6),
        ("for n in 1 2; do true; done && (exit 7) | cat && true # && a comment", 7),
        ("false | tee && for f in a b; do echo $f; done", 1),
        ("cd . && { false | cat && echo x; }", 1),
        ("(cd . && false | cat)", 1),
        ("[ ! -e core ] && false | cat && echo done\n# a comment", 1),
        ("false | cat && grep -c x <<< x", 1),
        ("for n in 1; do (exit 3); done 2>&1 | cat >/dev/null", 3),
        ("if true; then (exit 4) |& cat; fi", 4),
        ("run() { (exit 4) | cat; }; run", 4),
        ("cat <<'END' | (cat; exit 2) | cat\nit's a | b\nEND\n", 2),
        ('echo "$(echo "a | b; c")" ${#HOME} $((1 | 2)) | (cat; exit 2) | cat', 2),
        ("echo ok | cat && ! grep -q x /dev/null", 0),
        ("echo ok | cat; if grep -q x /dev/null; then exit 1; elif false | true; then true; else exit 2; fi", 0),
        ("! grep -E 'a|b' /dev/null", 0),
        ("echo a|cat; while read line; do echo $line; done < /dev/null", 0),
        ("case b in a|b) true | cat;; *) false;; esac", 0),
        ("(( 1 | 0 )) && words=(a b) && cat <(false | true) >| /dev/null", 0),
        ("false | true; test ${PIPESTATUS[1]} = 0", 0),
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
    log = Log(str(tmp_path / "log"), command.watched, Scrubber(), on_seen, command.tallies)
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
