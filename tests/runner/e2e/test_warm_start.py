"""A warm Python process behaves as a fresh one would, or it is not used. See fixtures/warm."""

import os
import shutil
import signal
import textwrap
from pathlib import Path

import pytest
from harness import FIXTURES, wait_until

PINNED = ("--runtime", "host", "--toolchain", "pinned")
WARM = "--env=EXPECT=warm"
NOT_LEARNT = "no earlier run has shown what it imports"
slow = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "warm", tmp_path / "warm")


def starts(launch):
    return [(attempt["warm"], attempt.get("why_fresh")) for attempt in launch["attempts"]]


@pytest.mark.slow_in_docker
@pytest.mark.parametrize("runtime", ["host", "docker"], indirect=True)
def test_ranks_and_their_children_start_warm_and_behave_as_fresh_ones(gpumatrix, folder, runtime):
    where = PINNED if runtime == "host" else ("--runtime", runtime)
    first = gpumatrix("run", "same", *where, cwd=folder)
    assert first.code == 0, first
    assert starts(first.launches("same")["ranks"]) == [(False, [NOT_LEARNT])]
    second = gpumatrix("run", "same", *where, WARM, cwd=folder)
    assert second.code == 0, second
    assert all(launch["attempts"][0]["warm"] and not launch["notes"] for launch in second.launches("same").values())
    assert (second.out / "same/ranks/rank-1.log").read_text().count("heavy says hello") == 1


@slow
def test_ranks_start_warm_under_mpich(gpumatrix, folder):
    with (folder / "gpumatrix.toml").open("a") as manifest:
        manifest.write('[environment]\nmpi = "mpich"\n')
    for expectation in ((), (WARM,)):
        result = gpumatrix("run", "same", *PINNED, *expectation, cwd=folder)
        assert result.code == 0, result


@slow
def test_later_attempts_start_warm_and_faults_keep_their_lines(gpumatrix, folder):
    for is_first_warm in (False, True):
        launch = gpumatrix("run", "faults", *PINNED, cwd=folder).launches("faults")["a"]
        assert [warm for warm, _ in starts(launch)] == [is_first_warm, True, True]
        crash, hang = launch["failures"]
        assert (crash["cause"], crash["rank"], crash["line"], hang["cause"]) == ("crash", 1, 10, "hang")
        assert launch["stacks"][0]["ranks"] == [0, 1] and "in test_hangs" in launch["stacks"][0]["summary"]
        assert [case["outcome"] for case in launch["cases"]] == ["failed", "failed", "passed"]


def test_the_crash_of_a_warm_worker_has_its_rank_and_line(gpumatrix, folder):
    assert gpumatrix("run", "inner", *PINNED, cwd=folder).code == 0
    (failure,) = gpumatrix("run", "inner", *PINNED, WARM, cwd=folder).launches("inner")["a"]["failures"]
    assert (failure["cause"], failure["group"], failure["rank"], failure["line"]) == ("crash", 1, 1, 11)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def processes_of(label):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [int(path.parent.name)] if label in path.read_bytes().split(b"\0") else []
        except OSError:
            continue
    return found


@pytest.mark.parametrize(
    "victim", ["gpumatrix", *(pytest.param(each, marks=slow) for each in ("server", "parent", "supervisor", "agent"))]
)
def test_a_kill_leaves_no_process_behind(gpumatrix, folder, victim):
    assert gpumatrix("run", "waits", *PINNED, cwd=folder).code == 0
    started = gpumatrix.start("run", "waits", *PINNED, WARM, "--no-diagnose", cwd=folder)
    file = started.out / "waits/a/pids"
    server, parent, worker, daemon = map(int, wait_until(lambda: file.exists() and file.read_text().split()))
    variables = Path(f"/proc/{daemon}/environ").read_bytes().split(b"\0")
    (label,) = (each for each in variables if each.startswith(b"GPUMATRIX_AGENT="))
    (scratch,) = (each for each in variables if each.startswith(b"TMPDIR="))
    supervisor = int(scratch.split(b"-")[2])
    agent = int(Path(f"/proc/{supervisor}/stat").read_text().rpartition(")")[2].split()[1])
    pids = {"gpumatrix": started.process.pid, "server": server, "parent": parent, "supervisor": supervisor}
    os.kill(pids.get(victim, agent), signal.SIGKILL)
    if victim == "server":  # whose forks go on without it
        assert is_alive(worker)
        started.process.terminate()
    assert started.finish().code != 0
    wait_until(lambda: not processes_of(label) and not any(map(is_alive, (server, parent, worker, daemon))), 30)
    wait_until(lambda: not list(Path("/tmp").glob(f"gm-{label.decode().partition('=')[2]}-*")), 30)


class OneLaunch:
    def __init__(self, gpumatrix, folder):
        self.gpumatrix, self.folder = gpumatrix, folder
        with (folder / "gpumatrix.toml").open("a") as manifest:
            manifest.write('[suites.s]\nlaunches = { name = "a", pytest = "test_a.py" }\n')

    def write(self, text, file="test_a.py"):
        (self.folder / file).write_text(textwrap.dedent(text))

    def run(self, *options):
        self.result = self.gpumatrix("run", "s", *PINNED, *options, cwd=self.folder)
        return self.result.launches("s")["a"]


@pytest.fixture
def one(gpumatrix, folder):
    return OneLaunch(gpumatrix, folder)


def edit(name, before, check, why, *marks):
    return pytest.param(f"{before}\nimport heavy\ndef test_a(): assert {check}\n", why, id=name, marks=marks)


EDITS = [
    edit("variable", "import os; os.environ['HEAVY_MODE'] = 'x'", "heavy.MODE == 'x'", "HEAVY_MODE has another value"),
    edit("in C", "import os; os.environ['HEAVY_MODE_IN_C'] = 'x'", "heavy.MODE_IN_C == b'x'", "HEAVY_MODE_IN_C has"),
    edit("stub", "import sys; sys.modules['optional_extra'] = sys", "heavy.optional_extra", "finds another file", slow),
    edit("path", "import sys; sys.path.append('more')", "heavy.optional_extra", "optional_extra finds another", slow),
    edit("folder", "import os; os.chdir('/')", "True", "changes its folder", slow),
    edit(
        "patch",
        "import os, unittest.mock as m; m.patch('os.uname').start().return_value.sysname = 'Plan 9'",
        "heavy.SYSTEM == 'Plan 9'",
        "replaces os.uname",
        slow,
    ),
]


@pytest.mark.parametrize("text, why", EDITS)
def test_an_edit_that_changes_an_import_starts_the_attempt_again(one, text, why):
    (one.folder / "more").mkdir()
    one.write("", "more/optional_extra.py")
    one.write("import heavy\ndef test_a(): pass")
    one.run()
    one.write(text)
    launch = one.run()
    assert launch["status"] == "passed", one.result
    ((warm, (reason,)),) = starts(launch)
    assert not warm and why in reason and why in launch["notes"][0]
    assert (one.result.out / "s/a/rank-0.log").read_text().count("test session starts") == 1


def test_a_module_that_is_no_longer_imported_has_no_effect(one):
    one.write("import heavy.plugin\ndef test_a(): assert heavy.PLUGINS")
    assert one.run()["status"] == "passed"
    one.write("import heavy\ndef test_a(): assert heavy.PLUGINS")
    launch = one.run()
    assert launch["status"] == "failed" and "does not import heavy.plugin" in launch["notes"][0]
    launch = one.run()
    assert (launch["status"], starts(launch), launch["notes"]) == ("failed", [(True, None)], [])


@slow
def test_a_warning_of_an_import_can_still_be_an_error(one):
    one.write("import heavy\ndef test_a(): pass")
    one.run()
    one.write("[pytest]\nfilterwarnings = error::DeprecationWarning:test_a", "pytest.ini")
    assert "heavy is old" in one.run()["failures"][0]["message"]


@slow
def test_a_variable_that_the_program_always_sets_is_set_for_the_server_too(one):
    one.write("import os; os.environ['HEAVY_MODE'] = 'x'\nimport heavy\ndef test_a(): assert heavy.MODE == 'x'")
    one.run()
    launch = one.run()
    assert (launch["status"], starts(launch)) == ("passed", [(True, None)])


@slow
def test_a_launch_that_can_never_be_warm_is_soon_left_fresh(one):
    one.write("import os; os.environ['HEAVY_MODE'] = str(os.getpid())\nimport heavy\ndef test_a(): pass")
    launches = [one.run() for _ in range(4)]
    assert [len(launch["notes"]) for launch in launches] == [0, 1, 1, 0]
    assert "HEAVY_MODE" in launches[-1]["attempts"][0]["why_fresh"][0]


UNFIT = {
    "starts a thread": "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
    "keeps a file": "file = open(__file__)",
    "maps shared memory": "import mmap; memory = mmap.mmap(-1, 8)",
    "makes a temporary file": "import tempfile; folder = tempfile.TemporaryDirectory()",
    "seeds or uses": "import random; random.seed(0)",
    "reads GPUMATRIX_RANK": "os.environ['GPUMATRIX_RANK']",
    "starts MPI": "from mpi4py import MPI",
    "runs the project's own code": "import sys; sys.path.append(os.getcwd()); import own",
}


@pytest.mark.parametrize("why", [pytest.param(why, marks=[slow] if index else []) for index, why in enumerate(UNFIT)])
def test_each_process_imports_for_itself_what_no_server_may_have(one, why):
    one.write(f"import os, heavy\nLOADED_IN = os.getpid()\n{UNFIT[why]}", "site-packages/odd.py")
    one.write("", "own.py")
    one.write("import os, odd\ndef test_a(): assert odd.LOADED_IN == os.getpid(); odd.heavy.check_start()")
    one.run()
    launch = one.run(WARM)
    assert launch["status"] == "passed", one.result
    ((warm, (reason,)),) = starts(launch)
    assert warm and why in reason


@slow
def test_warm_start_can_be_turned_off_and_repro_follows_the_record(one):
    one.write("import heavy\ndef test_a(): assert heavy.LOADED_IN != __import__('os').getpid()")
    assert one.run()["status"] == "failed"
    record = one.result.out / "s/run.json"
    assert one.run()["status"] == "passed"
    launch = one.run("--no-warm")
    assert launch["status"] == "failed" and "--no-warm" in launch["rerun"]
    assert starts(launch) == [(False, ["warm start is turned off"])]
    again = one.gpumatrix("repro", record, "--here", "--yes", cwd=one.folder)
    assert starts(again.launches("s")["a"]) == [(False, ["warm start is turned off"])], again
