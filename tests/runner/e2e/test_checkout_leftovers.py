"""On the host, launches can write into a read-only checkout. No later pass may rest on what they left there."""

import os
import signal

import pytest
from harness import git, wait_until

HOST = ("--runtime", "host")


def manifest(**commands):
    return "".join(f"[[suites.s.launches]]\nname = '{name}'\ncommand = '{text}'\n" for name, text in commands.items())


def commit(folder):
    git(folder, "init", "-q")
    git(folder, "add", "--all")
    git(folder, "commit", "-q", "-m", "first")


IMPORT = 'python3 -c "import made"'
# A launch's script in each run, and the runs' exit codes.
SCRIPTS = {
    "a module with bytecode": ([f"echo A=1 > made.py; {IMPORT}", IMPORT], [0, 3]),
    "an empty module": ([f"{IMPORT} || {{ touch made.py; exit 1; }}"] * 2, [1, 3]),
    "a log that is read": (["echo ok > run.log", "grep ok run.log"], [0, 3]),
    "a log that is read, and then written": (
        ["echo ok > run.log", *["grep ok run.log; echo ok > run.log"] * 2],
        [0, 3, 3],
    ),
    "a log that is appended to, and read": (["echo ok >> run.log", "echo bad >> run.log; grep ok run.log"], [0, 3]),
    "a log that is renamed, and read": (["echo ok > run.log", "mv run.log old.log; grep ok old.log"], [0, 3]),
    "a log that only has to exist": (["test -e done.log || { touch done.log; exit 1; }"] * 2, [1, 3]),
    "a log that is appended to": (["echo 1 >> run.log; false", "echo 2 >> run.log", "echo 3 >> run.log"], [1, 0, 0]),
    "files that are written, and read": (
        [f"echo A={n} | tee made.py > run.log; {IMPORT} && grep {n} run.log" for n in (1, 2)],
        [0, 0],
    ),
    "files that nobody reads": (["echo 1 | tee made.py > run.log; false", "true"], [1, 0]),
    "a cache": ([f"test -e made.py || echo A=1 > made.py; {IMPORT}"] * 2, [0, 0]),
}
QUICK = ("a module with bytecode", "a log that is appended to, and read", "files that are written, and read", "a cache")
WAYS = [
    pytest.param(name, is_in_git, marks=[] if is_in_git and name in QUICK else pytest.mark.slow)
    for name in SCRIPTS
    for is_in_git in (True, False)
]


@pytest.mark.parametrize(("name", "is_in_git"), WAYS)
def test_a_pass_is_refused_only_if_it_may_rest_on_a_leftover(gpumatrix, project, name, is_in_git):
    scripts, codes = SCRIPTS[name]
    folder = project(manifest(a="sh t.sh"), t_sh="")
    if is_in_git:
        commit(folder)
    for script, code in zip(scripts, codes, strict=True):
        (folder / "t.sh").write_text(script)
        result = gpumatrix("run", "s", *HOST, cwd=folder)
        assert result.code == code and ("an earlier run left" in result.stdout + result.stderr) == (code == 3), result


def test_a_launch_that_reads_what_another_has_left_is_refused_until_the_user_adopts_it(gpumatrix, project):
    folder = project(manifest(a="echo ok > made.txt", b="until grep ok made.txt; do sleep 0.1; done"))
    commit(folder)
    assert gpumatrix("run", "s", *HOST, "--jobs", "2", cwd=folder).code == 0
    assert gpumatrix("run", "s", *HOST, "--only", "b", cwd=folder).code == 3
    git(folder, "add", "made.txt")
    assert gpumatrix("run", "s", *HOST, "--only", "b", cwd=folder).code == 0


@pytest.mark.parametrize("again", [("--failed",), pytest.param(("--only", "b"), marks=pytest.mark.slow)])
def test_a_plot_of_a_launch_that_is_left_out_refuses_no_pass_after_an_edit(gpumatrix, project, again):
    folder = project(
        manifest(a="sleep 0.3; echo 1 > plot.png", b="until test -e plot.png; do sleep 0.1; done; sh t.sh")
    )
    (folder / "t.sh").write_text("false")
    commit(folder)
    first = gpumatrix("run", "s", *HOST, "--jobs", "2", cwd=folder)
    assert first.code == 1
    (folder / "t.sh").write_text("true")
    result = gpumatrix("run", "s", *HOST, *again, "--out", first.out, cwd=folder)
    assert result.code == 0, result


@pytest.mark.slow
def test_a_plot_of_a_test_that_is_left_out_counts_only_once_no_test_makes_it(gpumatrix, project):
    tests = "def test_plot(): {}\ndef test_other(): assert {}\n"
    folder, plot = project("suites.s.launches = { name = 'a', pytest = 'test_a.py' }"), "open('plot.png', 'w')"
    (folder / "test_a.py").write_text(tests.format(plot, False))
    out = gpumatrix("run", "s", *HOST, cwd=folder).out
    (folder / "test_a.py").write_text(tests.format("pass", True))
    codes = [gpumatrix("run", "s", *HOST, *each, "--out", out, cwd=folder).code for each in (["--failed"], [])]
    assert codes == [0, 3]


@pytest.mark.parametrize(("then", "code"), [("grep ok made.txt", 3), ("echo ok > made.txt; grep ok made.txt own", 0)])
def test_the_leftovers_of_a_killed_run_are_known(gpumatrix, project, then, code):
    folder = project(manifest(a="sh t.sh"), t_sh="echo ok > made.txt; sleep 60")
    commit(folder)
    (folder / "own").write_text("before")
    killed = gpumatrix.start("run", "s", *HOST, cwd=folder)
    wait_until((folder / "made.txt").exists)
    (folder / "own").write_text("meanwhile")
    killed.process.send_signal(signal.SIGKILL)
    killed.finish()
    (folder / "t.sh").write_text(then)
    result = gpumatrix("run", "s", *HOST, cwd=folder)
    assert result.code == code, result


@pytest.mark.slow
def test_a_launch_that_was_interrupted_has_not_failed_for_the_lack_of_a_plot(gpumatrix, project, tmp_path_factory):
    mark = tmp_path_factory.mktemp("marks") / "b"
    a = f"until test -e {mark}; do sleep 0.1; done; touch plot.png; sleep 60"
    folder = project(manifest(a=a, b=f"test -e {mark} || {{ touch {mark}; sleep 60; }}"))
    interrupted = gpumatrix.start("run", "s", *HOST, "--jobs", "2", cwd=folder)
    wait_until((folder / "plot.png").exists)
    interrupted.process.terminate()
    interrupted.finish()
    assert gpumatrix("run", "s", *HOST, "--only", "b", cwd=folder).code == 0


@pytest.mark.slow
def test_a_leftover_that_the_user_has_edited_is_theirs(gpumatrix, project):
    folder = project(manifest(a=f"{IMPORT} || {{ echo A=1 > made.py; exit 1; }}"))
    assert gpumatrix("run", "s", *HOST, cwd=folder).code == 1
    (folder / "made.py").write_text("A=2")
    assert gpumatrix("run", "s", *HOST, cwd=folder).code == 0


@pytest.mark.parametrize(("build", "code"), [("cp made.h {build} || true", 3), ("true", 0)])
def test_what_the_build_reads_counts_for_later_runs_too_and_our_own_hashing_does_not(gpumatrix, project, build, code):
    folder = project(f"build.run = '{build}'\n" + manifest(a="sh t.sh"), t_sh="echo 1 > made.h")
    commit(folder)
    assert gpumatrix("run", "s", *HOST, cwd=folder).code == 0
    (folder / "t.sh").write_text("true")
    assert [gpumatrix("run", "s", *HOST, cwd=folder).code for _ in range(2)] == [code, code]


def test_code_behind_an_ignored_link_is_code(gpumatrix, project, tmp_path_factory):
    folder, elsewhere = project(manifest(a="sh lib/t.sh", b="true")), tmp_path_factory.mktemp("elsewhere")
    (folder / ".gitignore").write_text("lib\n")
    os.symlink(elsewhere, folder / "lib")
    commit(folder)
    (elsewhere / "t.sh").write_text("true")
    out = gpumatrix("run", "s", *HOST, cwd=folder).out
    codes = []
    for name in ("data.bin", "t.sh"):
        (elsewhere / name).write_text("false")
        assert gpumatrix("run", "s", *HOST, "--only", "b", "--out", out, cwd=folder).code == 0
        codes.append(gpumatrix("report", out, cwd=folder).code)
    assert codes == [0, 1]


def test_runs_take_turns_with_a_tree_that_launches_write_into(gpumatrix, project, tmp_path_factory):
    marks = tmp_path_factory.mktemp("marks")
    script = f"touch {marks}/$WHO; while test -e {marks}/hold; do sleep 0.1; done; mkdir $1/new"
    folder = project("build.run = 'true'\n" + manifest(a="sh t.sh {build}"), t_sh=script)
    assert gpumatrix("run", "s", *HOST, "--env=WHO=first", cwd=folder).code == 0
    (marks / "hold").touch()
    holder = gpumatrix.start("run", "s", *HOST, "--env=WHO=holder", cwd=folder)
    wait_until((marks / "holder").exists)
    waiter = gpumatrix.start("run", "s", *HOST, "--env=WHO=waiter", cwd=folder)
    wait_until(lambda: (marks / "waiter").exists() or "waiting for the build tree" in waiter.stdout)
    (marks / "hold").unlink()
    assert [each.finish().code for each in (holder, waiter)] == [0, 0]
