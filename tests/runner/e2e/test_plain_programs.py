"""The report of a program without a framework, in C, C++ and Fortran, under both MPIs."""

import os
import re

import pytest
from harness import FIXTURES, Gpumatrix
from test_debug import terminal  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("plain-programs")]
PROJECT = FIXTURES / "plain_programs"
# By test: the mark of its line, its rank, its finding's kind, and words of its message.
WRONG = {
    "abort": ("abort", 1, "MPI_Abort", "(error code 3)"),
    "exit": ("exit", 1, "exit", "exited with status 4"),
    "leave": ("leave", 1, "exit", "without MPI_Finalize"),
    "truncate": ("truncate", 1, "MPI error", "MPI_Recv failed: "),
    "copy": ("copy", 1, "MPI error", "MPI_Send failed: "),
    "handler": ("handler", 1, "SIGSEGV", "called MPI_Abort"),
    "thread": ("thread", 1, "MPI_Abort", "(error code 5)"),
    "early": ("early", None, "SIGABRT", "died of SIGABRT"),
    "serial": ("serial", None, "exit", "exited with status 1"),
    "throws": ("throws", 1, "SIGABRT", "died of SIGABRT"),
    **{f"f-abort-{binding}": ("f-abort", 1, "MPI_Abort", "(error code 3)") for binding in (77, 90, 2008)},
    **{f"f-call-{binding}": ("f-call", 1, "MPI error", "MPI_Send failed: ") for binding in (77, 90, 2008)},
    "f-bounds": ("f-bounds", 1, "Fortran runtime error", "above upper bound"),
    "f-bounds-bare": ("f-bounds", 1, "Fortran runtime error", "above upper bound"),
    "f-error-stop": ("f-error-stop", 1, "ERROR STOP", "halo is wrong"),
    "f-stop": ("f-stop", 1, "STOP", "halo is too thin"),
    "f-segv": ("f-segv", 1, "SIGSEGV", "died of SIGSEGV"),
    "command": ("abort", 1, "MPI_Abort", "(error code 3)"),
    "script": ("truncate", 1, "MPI error", "MPI_Recv failed: "),
    "serial-script": ("serial", None, "exit", "exited with status 1"),
    "lone-abort": ("lone-abort", None, "MPI_Abort", "called MPI_Abort"),
    "inner-abort": ("abort", 1, "MPI_Abort", "that mpiexec started"),
    "inner-error-stop": ("f-error-stop", 1, "ERROR STOP", "halo is wrong"),
}
WITHOUT_LINE = {"return", "quit", "past-a-helper", "not-diagnosed", "in-a-pipe", "driver"}


def marked(mark):
    (place,) = (
        (name, number)
        for name in ("plain.c", "throws.cpp", "halo.F90")
        for number, line in enumerate((PROJECT / name).read_text().splitlines(), 1)
        if line.endswith((f"// {mark}", f"! {mark}"))
    )
    return place


@pytest.fixture(scope="module", params=["openmpi-host", "mpich-host", "openmpi-docker"])
def run(request, tmp_path_factory):
    """Its result, its launches, and its failures by test or launch."""
    mpi, runtime = request.param.split("-")
    if runtime == "docker":
        request.getfixturevalue("needs_docker")
    result = Gpumatrix(tmp_path_factory.mktemp("plain"))("-C", PROJECT, "run", f"plain-{mpi}", "--runtime", runtime)
    assert result.code == 1, result
    launches = result.launches(f"plain-{mpi}")
    failures = {each.get("test", name): each for name, launch in launches.items() for each in launch["failures"]}
    return result, launches, failures


@pytest.mark.parametrize("name", WRONG)
def test_a_bad_ending_has_its_line_rank_and_message(run, name):
    mark, rank, kind, words = WRONG[name]
    failure = run[2][name]
    assert (failure.get("file"), failure.get("line")) == marked(mark), failure
    assert (failure.get("rank"), failure["finding"]["kind"]) == (rank, kind), failure
    assert words in failure["message"]


@pytest.mark.parametrize("name", sorted(WITHOUT_LINE))
def test_no_line_is_made_up(run, name):
    assert not {"file", "line", "finding"} & run[2][name].keys()


def test_healthy_programs_keep_their_verdicts(run):
    _, launches, failures = run
    outcomes = {case["name"]: case["outcome"] for case in launches["ctest"]["cases"] if case["name"].startswith("ok-")}
    assert outcomes.pop("ok-skip") == "skipped"
    assert list(outcomes.values()) == ["passed"] * 8
    assert failures.keys() == WRONG.keys() | WITHOUT_LINE


def test_nothing_runs_twice_and_no_boilerplate_is_shown(run):
    result, launches, failures = run
    assert {each["purpose"] for launch in launches.values() for each in launch["attempts"]} == {"first"}
    shown = result.stdout + "".join(each.get("log_tail", "") for each in failures.values())
    assert not re.search(r"\0|\\x00|kill all MPI processes|has exited due to|see the FAQ|Backtrace", shown)


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
@pytest.mark.parametrize("name", ["exit", "truncate", "f-abort-2008", "f-error-stop"])
def test_debug_stops_at_that_line(terminal, mpi, name):  # noqa: F811
    choice = (f"plain-{mpi}", "--only", "ctest", "--filter", f"^{name}$", "--rank", 1)
    session = terminal("-C", PROJECT, "debug", *choice, "--runtime", "host")
    session.type("continue")
    file, line = marked(WRONG[name][0])
    session.expect(rf"about to end here:\s+#\d+ .*go_wrong [^#]*{file}\S*:{line}\b")
    session.type("print mode")
    session.expect(r"\$1 = ")
    session.type("quit")
    assert session.status() == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
def test_a_program_that_changes_its_user_gets_no_complaint_from_the_loader(gpumatrix, project):
    manifest = 'suites.s.launches = [{ name = "a", command = "sh as_nobody.sh", ranks = 1 }]'
    script = 'test -n "$LD_PRELOAD" && test -z "$(setpriv --reuid=65534 --regid=65534 --clear-groups true 2>&1)"'
    result = gpumatrix("run", "s", "--runtime", "host", cwd=project(manifest, as_nobody_sh=script))
    assert result.code == 0, result
