"""What earlier runs and odd callers leave behind: read-only folders, damaged state and closed streams."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import UnixStreamServer

import pytest
from harness import GPUMATRIX, ROOT

from gpumatrix.cli import bootstrap
from gpumatrix.environment.conda import toolchain
from gpumatrix.store.locks import entry_lock

HOST = ("--runtime", "host", "--toolchain", "path")
# Without these capabilities, root is held to a folder's mode like any other owner.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"] if os.getuid() == 0 else []


def test_read_only_folders_stop_no_later_run_rebuild_or_clean(gpumatrix, project, tmp_path):
    folder = project(
        """
        project.source = "copy"
        build.run = "sh lock.sh {build}"
        prepare.p = { run = "sh lock.sh {prepared}", inputs = "data/a.txt" }
        suites.s.launches = [
          { name = "a", command = "sh lock.sh {out} && chmod 555 data", needs = "p" },
          { name = "b", command = "true" },
        ]
        """,
        lock_sh='cd "$1" && mkdir -p ro/shut && touch ro/shut/file && chmod 0 ro/shut && chmod 555 ro .',
    )
    (folder / "data").mkdir()
    cache = tmp_path / "cache"
    settings = {"cwd": folder, "env": {"GPUMATRIX_CACHE": cache}, "program": [*AS_A_USER, *GPUMATRIX]}
    for text, options in (("1", ()), ("2", ("--rebuild", "--only", "a")), ("3", ("--rebuild",))):
        (folder / "data/a.txt").write_text(text)
        result = gpumatrix("run", "s", *HOST, *options, "--out", tmp_path / "out", **settings)
        assert result.code == 0, result
    result = gpumatrix("clean", "--all", **settings)
    assert result.code == 0 and not [path for path in cache.glob("trees/*") if path.is_dir()], result


STATEFUL = """
    project.source = "copy"
    build.run = "true"
    prepare.p = { run = "touch {prepared}/made", inputs = "a.txt" }
    suites.s.launches = { name = "a", command = "ls {prepared}/made", needs = "p" }
"""


def test_state_of_the_wrong_shape_counts_as_none(gpumatrix, project, tmp_path):
    settings = {"cwd": project(STATEFUL, a_txt=""), "env": {"GPUMATRIX_CACHE": tmp_path / "cache"}}
    assert gpumatrix("run", "s", *HOST, **settings).code == 0
    damages = [
        lambda state: {"files": [1]},
        lambda state: state | {"files": {"/elsewhere": [1, 2, 3, "x"]}, "at": "now"},
        lambda state: dict.fromkeys(state, 10**400),
    ]
    for damage in damages:
        files = [*tmp_path.glob("cache/trees/*/*.json"), *tmp_path.glob("cache/state/*.json")]
        assert {path.stem.partition("-")[0] for path in files} >= {"build", "mirror", "prepared", "index"}
        for path in files:
            path.write_text(json.dumps(damage(json.loads(path.read_text()))))
        result = gpumatrix("run", "s", *HOST, **settings)
        assert result.code == 0, result


def test_facts_of_the_wrong_shape_are_probed_again(gpumatrix, project, tmp_path):
    """In a cache of its own, which borrows the toolchain."""
    toolchain.install_on_host("cpp")
    (borrowed := tmp_path / "cache/toolchains").mkdir(parents=True)
    (borrowed / toolchain.prefix("cpp").name).symlink_to(toolchain.prefix("cpp"))
    folder = project('suites.s.launches = { name = "a", command = "true" }')
    for _ in range(2):
        arguments = ("run", "s", "--runtime", "host", "--toolchain", "pinned")
        assert gpumatrix(*arguments, cwd=folder, env={"GPUMATRIX_CACHE": borrowed.parent}).code == 0
        (facts,) = tmp_path.glob("cache/state/facts-*.json")
        facts.write_text('{"files": [1]}')


@pytest.mark.parametrize(
    ("closing", "command", "code"),
    [
        (">&-", "run good --runtime host", 0),
        ("<&- >&- 2>&-", "run bad --runtime host", 1),
        ("<&-", "shell good --runtime host", 0),
        (">&-", "list --json", 0),
        (">&-", "report nowhere", 1),
        ("2>&-", "run unknown", 2),
    ],
)
def test_a_closed_stream_changes_no_exit_code(project, closing, command, code):
    folder = project("""
        suites.good.launches = { name = "a", command = "echo fine" }
        suites.bad.launches = { name = "a", command = "false" }
    """)
    argv = ["sh", "-c", f'exec "$@" {closing}', "sh", *GPUMATRIX, *command.split()]
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
    assert done.returncode == code and "Traceback" not in done.stderr and "error:" not in done.stdout, done


def test_clean_spares_the_environment_that_nox_runs_gpumatrix_in(gpumatrix, tmp_path, monkeypatch):
    def install(argv):
        (folder,) = (lock.with_suffix("").with_suffix("") for lock in tmp_path.glob("venvs/*.install.lock"))
        folder.mkdir(exist_ok=True)

    with monkeypatch.context() as patch:
        patch.setenv("GPUMATRIX_CACHE", str(tmp_path))
        patch.setattr(bootstrap, "find_spec", lambda name: None)
        patch.setattr(subprocess, "call", install)
        python = bootstrap.python_with_dependencies(print)
        assert bootstrap.python_with_dependencies(print) == python
    result = gpumatrix("clean", "--all", env={"GPUMATRIX_CACHE": tmp_path})
    (finished,) = tmp_path.glob("venvs/*/finished")
    with entry_lock(finished.parent) as another_nox:
        assert "in use" in result.stdout and another_nox.take(alone=False), result


class DyingDaemon(BaseHTTPRequestHandler):
    """It tells its version, and hangs up on every other question."""

    def do_GET(self):
        if self.path.endswith("/version"):
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"ApiVersion": "1.41"}')


def test_clean_says_so_when_it_loses_the_daemon(gpumatrix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("daemon")
    with UnixStreamServer(str(folder / "socket"), DyingDaemon) as daemon:
        threading.Thread(target=daemon.serve_forever, daemon=True).start()
        result = gpumatrix("clean", env={"GPUMATRIX_CACHE": folder, "DOCKER_HOST": f"unix://{folder}/socket"})
        daemon.shutdown()
    assert result.code == 3 and "Docker stopped answering when asked to clean up" in result.stderr, result


def test_the_folder_of_a_repro_shell_is_one_that_clean_sees(gpumatrix, project, tmp_path):
    folder = project('suites.s.launches = { name = "a", command = "false" }')
    settings = {"cwd": folder, "env": {"GPUMATRIX_CACHE": tmp_path / "cache"}}
    failed = gpumatrix("run", "s", *HOST, **settings)
    assert gpumatrix("repro", failed.out, "--shell", "--here", "--yes", *HOST, **settings).code == 0
    assert list(tmp_path.glob("cache/**/run.json"))
    assert gpumatrix("clean", "--all", **settings).code == 0 and not list(tmp_path.glob("cache/**/run.json"))


def test_an_error_of_register_is_inert_on_github_and_needs_only_the_standard_library(project):
    folder = project(
        'suites.s.launches = { name = "a", command = "true", "##[error]forged" = 1 }', nox_py="Session = 0"
    )
    program = f"import sys; sys.path.append({str(ROOT / 'src')!r}); from gpumatrix.nox import register; register()"
    env = os.environ | {"GITHUB_ACTIONS": "true"}
    done = subprocess.run([sys.executable, "-S", "-c", program], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 2 and "## [error]forged" in done.stderr and "##[" not in done.stderr, done
