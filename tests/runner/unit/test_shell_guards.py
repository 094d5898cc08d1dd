"""A command of the manifest drops no failure, and each test program that it starts must sum up. The shells are real."""

import os
import subprocess
import tempfile
import tty

import pytest

from gpumatrix.frameworks.command import SUMMARIES
from gpumatrix.frameworks.shell import guarded
from gpumatrix.runtime.plain_job import plain_job
from gpumatrix.supervisor import shell
from gpumatrix.supervisor.output.starts import Starts

# Each stands for a binary: it holds its framework's signature, and with `early` ends before its tests.
PROGRAMS = {
    "catch": '# A Catch2 test executable\n[ "$1" = --early ] || echo "All tests passed (1 assertion in 1 test case)"',
    "empty": '# A Catch2 test executable\necho "No tests ran"',
    "writer": '# A Catch2 test executable\n[ "$3" = --early ] || echo "</testsuites>" > "$2"',
    "silent": '# TestFactoryImpl\n[ "$1" = --early ] || echo \'result="completed"\' > "${GTEST_OUTPUT#xml:}"',
    "solver": "# doctest version is \necho solved",
    "good": "true",
    "bad": "exit 7",
}


def run(command, folder):
    """Returns the exit status, the output, and what the notes of the starts tell."""
    for name, text in PROGRAMS.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    job = plain_job(folder, shell=command)
    job["guarded_shell"], job["markers"] = guarded(command, notes_starts=True), SUMMARIES
    starts = Starts(job, tempfile.mkdtemp(dir=folder))
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    env = {**os.environ, **starts.variables, "GPUMATRIX_SITE": "/site"}
    status = subprocess.call(shell.command_line(job), cwd=folder, env=env, stdout=theirs, stderr=theirs, timeout=60)
    os.write(theirs, b"\0")
    output = b""
    while not output.endswith(b"\0"):
        output += os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    starts.count_summaries(output)
    return status, output[:-1].decode(), dict(starts.markers())


@pytest.fixture(params=["bash", "sh"])
def any_shell(request, monkeypatch):
    if request.param == "sh":
        monkeypatch.setattr(shell.shutil, "which", lambda name, **_: None if name == "bash" else name)


@pytest.mark.parametrize(
    "command",
    [
        "./bad && echo ok\necho done",
        "./good && ./bad && ./good; echo done",
        "./bad >log && ./good >log  # a comment\necho done",
        "./bad &&\n  ./good\necho done",
        "[ -d . ] && ./bad && echo ok\necho done",
        "./bad && ./good && export A=1\necho done",
        "for i in 1 2; do ./bad && echo ok; done; echo done",
        "if true; then ./bad && echo ok; fi; echo done",
        "if false; then :; else ./bad && echo ok; fi; echo done",
        "case a in a) ./bad && echo ok;; esac; echo done",
        "f() { ./bad && echo ok; echo more; }; f",
        "(./bad && echo ok; echo more)",
        "./good || true\n./bad && echo ok\necho done",
        "./bad && cat <<END\na && b\nEND\necho done",
        "./bad <<END && echo ok\ntext\nEND\necho done",
        "./bad && ./good 2>&1 | tee log\necho done",
        "./bad | sort | uniq && echo ok\necho done",
        "./bad <<END | cat && ./good\n  END\nEND\necho done",
        "ls | sort | cat  # a comment\n./bad && ./good > log\necho done",
        "command ./bad && ./good; echo done",
        "for program in ./bad ./good; do $program; done && echo done",
        "cd . && (./bad; ./good) && echo ok\necho done",
        "f() { ./bad; ./good; }; f && echo done",
        "./bad 2>&1 | tee log &\nsleep 0.2; ./good\nwait",
        "./bad & job=$!; while kill -0 $job 2>/dev/null; do sleep 0.05; done; wait",
        "./bad & a=$!; ./good & wait $a $!",
        "./bad & ./good & wait",
        "./bad >log &\nsleep 0.1; ./good\nwait\necho done",
        "for i in 1 2; do ./bad & done; wait",
        "sleep 60 & server=$!; ./bad & kill $server; wait",
    ],
)
def test_no_failure_is_dropped(tmp_path, any_shell, command):
    if " | " in command and subprocess.call([shell.shutil.which("bash") or "sh", "-c", "set -o pipefail"]):
        pytest.skip("this shell has no pipefail")
    status, output, _ = run(command, tmp_path)
    assert status == 7 and "done" not in output, output


def test_a_command_that_could_drop_a_failure_and_cannot_be_parsed_is_refused(tmp_path):
    status, output, _ = run("for i do :; done; ./bad && ./good; echo done", tmp_path)
    assert status == 2 and "move it into a script" in output
    assert run("for i do :; done; ./good; echo done", tmp_path)[:2] == (0, "done\n")


def test_a_negation_is_an_assertion_on_any_line(tmp_path):
    status, output, _ = run("echo error > log\n! grep -q error log\necho done", tmp_path)
    assert (status, output) == (1, "gpumatrix: line 2 of the command has failed. If it may, end it with `|| true`.\n")


@pytest.mark.parametrize(
    "command",
    [
        "./good && ./good\n! ./bad\n",
        "[ -d nowhere ] && ./bad\n",
        "[[ -d nowhere && -d . ]] && ./bad && ./bad\n",
        "(( 0 )) && ./bad\n",
        "command -v nothing >/dev/null && ./bad\n",
        "echo a | grep -q b && ./bad\n",
        "! ./good && ./bad\n",
        "./bad && exit 1\n",
        './bad && { echo "it should have failed"; exit 1; }\n',
        "./bad && export HAS_GPU=1\n",
        "for program in ./bad ./good; do $program && break; done\n",
        "./bad && ./good || true\n",
        "if ./bad && ./good; then exit 1; elif ./bad && ./good; then exit 1; fi\n",
        "while ./bad && ./good; do exit 1; done\n",
        "f() { ./bad && ./good; }; if f; then exit 1; fi\n",
        "set +e\n./bad && ./good\n[ $? = 7 ] || exit 1\n",
        '[ "$(echo "a && b"; echo `echo c && echo d`)" = "a && b\nc d" ]\n',
        "cat > file <<END\n./bad && $(echo x)\nwait\nEND\n[ \"$(cat file)\" = './bad && x\nwait' ]\n",
        "./good & ./good & wait\n",
        "for i in 1 2; do ( ./good & ./good & wait ) & done; wait\n",
        "f() { ./good && ./catch > log; ./good; }; export -f f; bash -ec f\n",
        'set -x; text=$(./solver check 2>&1); [ "$text" = solved ]\n',
        "cd . && ./good\ncat - <<END 2>&1 | tee log &\nit's\nEND\nwait; grep -q s log\n",
        "n=1; time {\n./good ${PWD:$n} $((10#$n)) 2>/dev/null <<< x && [ \\( a \\) ]\n}\n",
        "./bad && ./good; status=$?; [ $status = 7 ]\n",
        'set +o pipefail; cd . && ./bad | cat\n[ "${PIPESTATUS[0]}" = 7 ]\n',
        "is_ci() { [ -d nowhere ]; }; is_ci && ./bad\n",
        "export PYTHONPATH=$PWD; $PYTHONPATH/good; echo PYTHONPATH=a >log; [ $(cat log) = PYTHONPATH=a ]\n",
        '(/bin/sleep 60 >log) & sleep 0.3; [ "$(cat /proc/$!/comm)" = sleep ]; kill $!\n',
        "./bad & wait $! || true; wait\n",
        "./bad & wait || true\n",
        "sh -c 'trap \"exit 1\" TERM; sleep 5 & wait' & kill $!; wait\n",
        '/bin/sleep 60 >log & sleep 0.3; [ "$(cat /proc/$!/comm)" = sleep ]; kill $!\n',
        'set -u; IFS=,; A="x y" ./good >log; time ./good; n=0; ./good $((n += 1)); [ $n = 1 ]\n',
        "./good $(echo once >>log); [ $(wc -l <log) = 1 ]\n",
    ],
)
def test_what_a_script_decides_itself_stays_its_own(tmp_path, command):
    status, output, _ = run(command + "echo done", tmp_path)
    assert status == 0 and output.endswith("done\n"), output


SPELLINGS = [
    "./catch {}",
    "./catch {} > log",
    "./catch {} > /dev/null 2>&1",
    "./catch {} | wc -l",
    "./catch {} 2>&1 | tee log",
    "text=$(./catch {})",
    "exec > log; ./catch {}",
    "mkdir sub && cd sub && A=1 timeout 9 ../catch {}",
    "if [ -x catch ]; then ./catch {}; fi",
    "for program in ./catch; do $program {}; done",
    "PATH=.:$PATH; catch {}",
    "PATH=.:$PATH; catch {} > log",
    "exec ./catch {} > log",
    ">log ./catch {}",
    "./catch {} || exit 1",
    "$(pwd)/catch {}",
    "./catch >> log; ./catch {} >> log",
    "./catch; ./catch {}",
    "./catch {} > log; ./catch",
    "./catch {} > log & ./catch > other & wait",
    "./writer -o report.xml {}",
    "./catch; ./silent {}",
    "./silent {} > log",
]


@pytest.mark.parametrize("command", SPELLINGS)
def test_a_test_program_that_ends_before_its_tests_is_named(tmp_path, command):
    status, _, markers = run(command.format("--early"), tmp_path)
    assert status == 0 and markers["no-summary"] in ("catch", "silent", "writer")


@pytest.mark.parametrize(
    "command",
    [
        *(each.format("") for each in SPELLINGS),
        "if [ -x nothing ]; then ./catch --early; fi",
        "./catch --early --list-tests > names; ./catch",
        "./catch --early --version",
        "./solver check",
        "cp ./catch copy",
        "timeout 9 cp ./catch copy; timeout 9 echo install pytest",
        "printf 'from unittest import *\\nclass T(TestCase):\\n  def test(_): pass' >t.py; python3 -m unittest t 2>log",
    ],
)
def test_one_that_sums_up_or_runs_no_tests_is_not(tmp_path, command):
    status, output, markers = run(command, tmp_path)
    assert status == 0 and "no-summary" not in markers, output


def test_a_summary_counts_wherever_it_goes(tmp_path):
    assert "no-tests" in run("./empty > /dev/null", tmp_path)[2]


def test_the_output_still_goes_where_the_command_sends_it(tmp_path):
    status, output, _ = run("./catch > log; ./catch | cat - log | wc -l", tmp_path)
    assert (status, output.strip()) == (0, "2")
