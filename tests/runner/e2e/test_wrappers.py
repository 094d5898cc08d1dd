"""`wrapper` and --follow."""

import pytest
from harness import wait_until

SPY = """\
    #!/bin/sh
    file=$1; shift; echo "$1" > "$file"; exec "$@"
"""


def test_the_wrapper_gets_the_users_program_on_each_rank_of_each_attempt(gpumatrix, project, runtime):
    folder = project(
        """
        [suites.s]
        wrapper = ["{source}/spy.sh", "{out}/seen by {rank}"]
        launches = [
          { name = "tests", pytest = "test_a.py", ranks = 2, diagnose = false },
          { name = "one", command = "A=1 /usr/bin/printenv A > {out}/a", ranks = 2 },
          { name = "several", command = "true && true" },
          { name = "without", command = "true", wrapper = [] },
        ]
        """,
        spy_sh=SPY,
        test_a_py="import os\ndef test_exits(): os._exit(3)\ndef test_next(): pass",
    )
    (folder / "spy.sh").chmod(0o755)
    result = gpumatrix("-C", folder, "run", "s", "--runtime", runtime)
    seen = {str(path.relative_to(result.out / "s")): path.read_text().strip() for path in result.out.rglob("seen by *")}
    assert seen.pop("several/seen by 0").endswith("/bash"), result
    assert seen == {
        **{f"tests/{attempt}seen by {rank}": "python3" for attempt in ("", "attempt-2/") for rank in (0, 1)},
        **{f"one/seen by {rank}": "/usr/bin/printenv" for rank in (0, 1)},
    }
    assert (result.out / "s/one/a").read_text() == "1\n"
    assert "`wrapper` wraps its shell" in result.launches("s")["several"]["notes"][0]


def test_the_option_is_recorded_and_repro_asks_before_it_uses_it(gpumatrix, project):
    folder = project("""suites.s.launches = [{ name = "b", command = "printenv MARK" }]""")
    result = gpumatrix("-C", folder, "run", "s", "--wrapper", "env MARK=r{rank}", "--runtime", "host", "--follow")
    assert "s/b [0] r0\n" in result.stdout, result
    assert "'--wrapper=env '\"'\"'MARK=r{rank}'" in result.launches("s")["b"]["rerun"]
    again = gpumatrix("-C", folder, "repro", result.out, "--here", "--only", "b")
    assert again.code == 125 and "the wrapper env 'MARK=r{rank}'" in again.stdout, again
    assert gpumatrix("-C", folder, "repro", result.out, "--here", "--only", "b", "--yes").code == 0


@pytest.mark.parametrize(
    ("keys", "options", "code", "message"),
    [
        ('wrapper = "nsys-not-here profile"', (), 3, "there is no program 'nsys-not-here' in"),
        ('wrapper = "env A={rnak}"', (), 2, "unknown placeholder {rnak}; did you mean 'rank'"),
        ("gpus = 0", ("--wrapper", "env A={rnak}"), 2, "--wrapper: unknown placeholder {rnak}"),
        ("gpus = 0", ("--wrapper", "env 'A"), 2, "cannot be split"),
        ('sanitize = "memchek"', (), 2, "did you mean 'memcheck'"),
        ('mpirun-args = "valgrind -q"', (), 2, "would check gpumatrix's own shim, not the program"),
        ("gpus = 0", ("--follow", "2"), 2, "no chosen launch has such a rank; choose one below 2"),
        ("gpus = 0", ("--follow", "s"), 2, "put --follow after the sessions"),
    ],
)
def test_bad_input(gpumatrix, project, keys, options, code, message):
    folder = project(f'suites.s.launches = [{{ name = "a", command = "true", ranks = 2, {keys} }}]')
    result = gpumatrix("-C", folder, "run", "s", "--runtime", "host", *options)
    assert result.code == code and message in result.stderr, result


def test_follow_shows_one_ranks_lines_as_they_come_without_secrets(gpumatrix, project, tmp_path):
    command = f"echo from $RANK $MY_TOKEN; until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    folder = project(f'suites.s.launches = [{{ name = "a", command = "{command}", ranks = 2 }}]')
    options = ("--runtime", "host", "--env", "MY_TOKEN=hunter2hunter2", "--follow", "1")
    started = gpumatrix.start("-C", folder, "run", "s", *options)
    wait_until(lambda: "s/a [1] from 1 ***\n" in started.stdout)
    (tmp_path / "go").touch()
    result = started.finish()
    assert result.code == 0 and "from 0" not in result.stdout, result


def test_a_secret_in_the_wrapper_reaches_no_record(gpumatrix, project):
    folder = project('suites.s.launches = [{ name = "a", command = "printenv API_TOKEN NOTHING" }]')
    result = gpumatrix("-C", folder, "run", "s", "--wrapper", "env API_TOKEN=hunter2hunter2", "--runtime", "host")
    files = [path for path in result.out.rglob("*") if path.is_file()]
    assert result.code == 1 and not any(b"hunter2" in path.read_bytes() for path in files), result
    again = gpumatrix("-C", folder, "repro", result.out, "--here", "--yes")
    assert again.code == 125 and "give yours with --wrapper" in again.stderr, again
