"""The ranks that a test starts by itself are followed. See fixtures/inner_ranks."""

import shutil

import pytest
from harness import FIXTURES, SHORT_WAITS, Gpumatrix
from test_debug import Terminal

pytestmark = pytest.mark.xdist_group("inner ranks")
PROJECT = FIXTURES / "inner_ranks"
PINNED = ("--runtime", "host", "--toolchain", "pinned")
slow = pytest.mark.slow


def run(folder, session, mpi="openmpi"):
    project = PROJECT
    if mpi != "openmpi":
        project = shutil.copytree(PROJECT, folder / "project")
        with (project / "gpumatrix.toml").open("a") as manifest:
            manifest.write(f'[environment]\nmpi = "{mpi}"\n')
    result = Gpumatrix(folder)("run", session, *PINNED, "--jobs", 3, cwd=project, env=SHORT_WAITS)
    print(result.stdout)
    return result


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return run(tmp_path_factory.mktemp("python"), "python")


@pytest.fixture(scope="module", params=["openmpi", pytest.param("mpich", marks=slow)])
def mpi(tmp_path_factory, request):
    return run(tmp_path_factory.mktemp("mpi"), "mpi", request.param).launches("mpi")


def blames(launch):
    """By test: the cause, the rank, whether that is an inner one, and the line."""
    return {
        each.get("test", "").partition("::test_")[2]: (
            each["cause"],
            each.get("rank"),
            "group" in each,
            each.get("line"),
        )
        for each in reversed(launch.get("failures", []))
    }


def passed(launch):
    return [case["name"].partition("::test_")[2] for case in launch["cases"] if case["outcome"] == "passed"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_workers_exception_and_crash_have_its_rank_and_line(python, method):
    found = blames(python.launches("python")["faults"])
    assert found[f"fault[raise-{method}]"] == ("assertion", 1, True, 19)
    assert found[f"fault[crash-{method}]"] == ("crash", 1, True, 21)


def test_so_do_an_exit_and_a_task_but_a_worker_that_the_test_kills_is_not_blamed(python):
    found = blames(python.launches("python")["faults"])
    assert found["fault_exit"][:3] == ("exit", 1, True) and found["fault_in_executor"] == ("assertion", 0, True, 19)
    assert found["fault_of_its_own_after_a_kill"][:3] == ("assertion", None, False)


def test_each_has_its_log_and_its_column(python):
    launch = python.launches("python")["faults"]
    assert launch["cases"][0]["inner_ranks"] == {"passed": [0], "failed": [1]}
    own, whole = ((python.out / "python/faults" / name).read_text() for name in ("group-1-rank-0.log", "rank-0.log"))
    assert own == "words of rank 0\n" and "words of rank 0" in whole
    assert "rank 1 of those that the test starts" in (python.out / "python/report.html").read_text()


def test_faults_that_a_test_expects_are_green_in_one_attempt(python):
    launch = python.launches("python")["healthy"]
    assert (launch["status"], len(launch["attempts"])) == ("passed", 1)


def test_a_test_that_waits_for_a_failed_worker_is_ended(python):
    launch = python.launches("python")["stuck"]
    assert (blames(launch), passed(launch)) == ({"stuck": ("assertion", 1, True, 19)}, ["last"])


@pytest.mark.parametrize(("name", "test"), [("server", "crashes"), ("polls", "polls")])
def test_a_servers_crash_fails_one_test_and_the_later_ones_get_a_fresh_server(python, name, test):
    launch = python.launches("python")[name]
    assert [(each["cause"], each["exit_status"]) for each in launch["failures"]] == [("crash", -11)]
    assert list(blames(launch)) == [test] and passed(launch)[-1] == "last"


def test_a_wrapper_reaches_them(python, mpi):
    assert python.launches("python")["wrapped"]["status"] == mpi["wrapped"]["status"] == "passed"


def test_the_rank_that_ends_a_tests_own_job_is_named_although_its_output_is_captured(mpi):
    found = blames(mpi["jobs"])
    assert {test: blame[:3] for test, blame in found.items()} == {
        "fault[crash]": ("crash", 1, True),
        "fault[abort]": ("exit", 1, True),
        "fault[exit]": ("exit", 1, True),
        "fault_in_python": ("assertion", 1, True),
    }
    assert found["fault[crash]"][3] == 12 and blames(mpi["command"]) == {"": ("crash", 1, True, 12)}


def test_later_tests_get_fresh_ranks_after_one_has_left_a_test_early(mpi):
    launch = mpi["out-of-step"]
    assert sorted(blames(launch)) == ["fails_at_its_end", "leaves_a_message", "would_pass_on_the_stale_message"]
    assert (passed(launch), len(launch["attempts"])) == (["last"], 2)
    assert len(mpi["in-step"]["attempts"]) == 1


def test_an_mpi_program_does_not_pass_as_jobs_of_one_rank_without_mpirun(mpi):
    assert mpi["without-mpirun"]["status"] == "cancelled" and "a job of its own" in mpi["without-mpirun"]["reason"]


@slow
@pytest.mark.parametrize("launcher", ["openmpi", "mpich"])
def test_spawned_workers_and_a_deadlock(tmp_path, launcher):
    launches = run(tmp_path, "slow", launcher).launches("slow")
    raises, crashes = {"raises": ("assertion", 1, True, 12)}, {"crashes": ("crash", 1, True, 14)}
    native = {"native": ("crash", 1, True, 12)}
    assert {name: blames(launch) for name, launch in launches.items()} == {
        "deadlock": {"deadlock": ("hang", None, False, None)},
        "pool": raises,
        "pool-crash": crashes,
        "pool-direct": raises | crashes | native,
        "native": native,
    }
    assert all(passed(launch) for name, launch in launches.items() if name != "native")
    assert launches["deadlock"]["stacks"][0]["summary"] == "ranks 0, 1 in MPI_Recv, called from job.c:15"


@slow
def test_the_debugger_takes_an_inner_rank():
    screen = Terminal("-C", PROJECT, "debug", "mpi", "--only", "jobs", "--filter", "crash", "--rank", 1, *PINNED)
    screen.type("continue")
    screen.expect(r"SIGSEGV(?s:.*)job.c:12")
    screen.type("print rank")
    screen.expect(r"\$1 = 1")
    screen.type("quit")
    screen.status()


@slow
def test_a_sanitizer_reaches_a_spawned_rank(gpumatrix):
    result = gpumatrix("run", "slow", "--only", "native", "--sanitize", "valgrind", *PINNED, cwd=PROJECT)
    assert "Invalid write" in result.stdout and "job.c:12" in result.stdout, result


def test_what_capfd_holds_at_a_crash_is_in_the_log(gpumatrix, project):
    test = "import os\ndef test_a(capfd):\n    os.write(2, b'last %s' % b'words')\n    os.abort()"
    manifest = 'suites.s.launches = { name = "a", pytest = "test_a.py" }'
    result = gpumatrix("run", "s", *PINNED, cwd=project(manifest, test_a_py=test))
    assert "last words" in (result.out / "s/a/rank-0.log").read_text()


def test_without_mpirun_each_rank_gets_torchruns_variables(gpumatrix, project):
    command = "echo $RANK/$WORLD_SIZE $LOCAL_RANK $GROUP_RANK ${{OMPI_COMM_WORLD_RANK-none}}; exit $((RANK == 2))"
    manifest = f"suites.s.launches = {{ name = 'a', command = '{command}', start = 'torchrun', ranks = 3 }}"
    result = gpumatrix("run", "s", "--runtime", "host", "--toolchain", "path", cwd=project(manifest))
    assert (result.out / "s/a/rank-2.log").read_text() == "2/3 2 0 none\n"
    assert [(each["cause"], each["rank"]) for each in result.launches("s")["a"]["failures"]] == [("exit", 2)], result


def test_survivors_that_report_sigterm_are_not_blamed_for_a_crash(gpumatrix, project):
    script = """
        report() {
            echo '<testsuite><testcase name="t"><error message="got SIGTERM"/></testcase></testsuite>' > $1/$RANK.xml
            exit 1
        }
        trap "report $1" TERM
        touch $1/ready-$RANK
        if [ $RANK = 1 ]; then
            until [ -e $1/ready-0 ]; do sleep 0.05; done
            kill -SEGV $$
        fi
        while true; do sleep 1000 & wait; done  # sleep may get its SIGTERM first
    """
    manifest = 'suites.s.launches = { name = "a", command = "bash r.sh {out}", junit = "{out}/*.xml", ranks = 2 }'
    result = gpumatrix("run", "s", *PINNED, cwd=project(manifest, r_sh=script))
    assert (result.out / "s/a/0.xml").exists()
    assert [(each["cause"], each["rank"]) for each in result.launches("s")["a"]["failures"]] == [("crash", 1)], result


def test_a_pools_later_workers_get_the_next_numbers(gpumatrix, project):
    test = """
        import concurrent.futures, multiprocessing, os, time
        shared = concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
        def test_starts_one():
            shared.submit(os.getpid).result()
            shared.submit(time.sleep, 2)
            time.sleep(0.2)
        def test_starts_another():
            shared.submit(int, "x").result()
        def test_replaces():
            with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
                pool.apply(os.getpid)
                pool.apply(int, "x")
    """
    manifest = 'suites.s.launches = { name = "a", pytest = "test_a.py" }'
    result = gpumatrix("run", "s", *PINNED, cwd=project(manifest, test_a_py=test))
    assert [each["rank"] for each in result.launches("s")["a"]["failures"]] == [1, 1], result


def test_a_server_that_has_closed_its_pipe_and_is_not_yet_gone_explains_the_failure(gpumatrix, project):
    """The server's last thread keeps it from being waited for, as a busy host does for a moment."""
    server = """
        import ctypes, os, threading, time
        threading.Thread(target=lambda: (time.sleep(0.2), os.close(1), time.sleep(0.3), ctypes.string_at(0))).start()
        ctypes.CDLL(None).pthread_exit(0)
    """
    tests = """
        import subprocess, sys
        def test_a():
            assert subprocess.Popen([sys.executable, "server.py"], stdout=subprocess.PIPE).stdout.read()
    """
    folder = project('suites.s.launches = { name = "a", pytest = "test_a.py" }', server_py=server, test_a_py=tests)
    result = gpumatrix("run", "s", "--runtime", "host", "--no-diagnose", cwd=folder)
    assert result.launches("s")["a"]["cause"] == "crash", result
