"""The host runtime: the tools on PATH where they suffice, and otherwise the pinned toolchain in the cache."""

import json
import os
import re
import selectors
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpumatrix import variables
from gpumatrix.environment import toolchain
from gpumatrix.errors import Unavailable
from gpumatrix.gpus import Gpu
from gpumatrix.matrix import Session
from gpumatrix.paths import PACKAGE, digest, python_calling
from gpumatrix.project import Project
from gpumatrix.runtime.agent import in_thread
from gpumatrix.runtime.base import Bind, Environment, Worker

_ALWAYS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "HOME", "USER", "LOGNAME", "XDG_CACHE_HOME")
# These would mix the caller's tools into the pinned toolchain.
_FINDERS = (
    *("CC", "CXX", "CUDACXX", "CUDAHOSTCXX", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"),
    *("CMAKE_PREFIX_PATH", "PKG_CONFIG_PATH", "CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT", "MPI_HOME"),
    *("OPAL_PREFIX", "PMIX_PREFIX", "PRTE_PREFIX", "UCX_MODULE_DIR"),
    *("PYTHONHOME", "PYTHONUSERBASE", "VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_*"),
)
_PINNED_PROGRAMS = ("cmake", "ctest", "ninja", "nvcc", "mpirun", "mpiexec", "mpicc", "mpicxx", "mpic++", "g++", "c++")


class HostRuntime:
    name = "host"
    isolated = False

    def __init__(self, choice: str) -> None:
        self._choice = choice

    async def provide(self, project: Project, sessions: Sequence[Session], variant: str, work: Worker) -> Environment:
        why = "as --toolchain asks"
        if self._choice != "pinned":
            environment, missing = await in_thread(lambda: on_path(project, sessions))
            if not missing:
                return environment
            why = f"because PATH lacks {', '.join(missing)}"
            if self._choice == "path":
                raise Unavailable(f"PATH lacks {', '.join(missing)}; install that, or leave out --toolchain path")
        prefix = toolchain.prefix(variant)
        if not toolchain.is_installed(prefix):
            await work("toolchain", "gpumatrix.environment.toolchain:install_on_host", {"variant": variant})
        env = variables.matching(os.environ, _ALWAYS)
        env |= {
            "PATH": f"{toolchain.address(prefix)}/bin{os.pathsep}{env.get('PATH', os.defpath)}",
            "PYTHONNOUSERSITE": "1",
        }
        return Environment(digest(prefix), f"the pinned toolchain, {why}", True, env=env, entry=prefix)

    def channel(self, project: Project, environment: Environment, binds: list[Bind], gpus: Sequence[Gpu]) -> "Local":
        return Local(environment.env)


def on_path(project: Project, sessions: Sequence[Session]) -> tuple[Environment, list[str]]:
    env = variables.matching(os.environ, (*_ALWAYS, *_FINDERS))
    programs, modules = requirements(project, sessions)
    found = {program: shutil.which(program) for program in sorted(programs)}
    if missing := [program for program, path in found.items() if not path]:
        return Environment("", "", False), missing
    facts = probe(shutil.which("python3") or sys.executable, sorted(modules), env)
    missing = [f"Python's {module}" for module in facts["missing"]]
    if "mpirun" in programs and facts["tools"].get("mpi") == "unknown":
        missing.append("Open MPI (its mpirun is another)")
    if "cmake" in programs and _lacks_googletest(project.source):
        missing.append("googletest")
    tools = {name: shutil.which(name) for name in (*_PINNED_PROGRAMS, "python3")}
    identity = digest(tools, facts["tools"], variables.matching(env, (*_FINDERS, "LD_LIBRARY_PATH"), ["PYENV_*"]))
    return Environment(identity, "the tools on PATH", False, env=env, facts=facts), missing


def requirements(project: Project, sessions: Sequence[Session]) -> tuple[set[str], set[str]]:
    """The programs and Python modules that the sessions need, as far as the manifest shows."""
    manifest = project.manifest
    launches = [launch for session in sessions for launch in session.launches]
    steps = [manifest.prepare[name] for launch in launches for name in launch.needs]
    build = manifest.build.run if any(session.table.build for session in sessions) else ()
    commands = [*build, *(each.program for each in launches if each.kind == "command")]
    words = set(re.split(r"[\s;&|()]+", " ".join(commands).replace("Ninja", " ninja ")))
    programs = {*manifest.project.tools, *words.intersection(_PINNED_PROGRAMS)}
    if any(each.start == "mpirun" for each in launches) or any(step.ranks for step in steps):
        programs.add("mpirun")
    modules = {module for session in sessions for module in session.table.modules}
    for launch in (each for each in launches if each.kind == "pytest"):
        programs.add("python3")
        modules |= {"pytest", *(["xdist"] if launch.workers else [])}
        path = project.source / launch.program.partition("::")[0]
        files = [path] if path.is_file() else path.glob("*.py")
        if any(re.search(rb"^\s*(from|import) mpi4py", file.read_bytes(), re.MULTILINE) for file in files):
            programs.add("mpirun")
            modules.add("mpi4py")
    return programs, modules


def _lacks_googletest(source: Path) -> bool:
    """Only a project that asks CMake to find it needs it installed: many bring their own."""
    prefixes = ["/usr", "/usr/local", *os.environ.get("CMAKE_PREFIX_PATH", "").split(os.pathsep)]
    prefixes += map(os.path.dirname, os.get_exec_path())
    if any(Path(prefix, "include/gtest/gtest.h").exists() for prefix in prefixes):
        return False
    files = (file for depth in range(3) for file in source.glob("*/" * depth + "CMakeLists.txt"))
    return any(re.search(rb"find_package\(\s*GTest\b[^)]*REQUIRED", file.read_bytes()) for file in files)


def probe(python: str, modules: list[str], env: dict[str, str]) -> dict[str, Any]:
    argv = [python, "-B", str(PACKAGE / "supervisor/probe.py"), *modules]
    done = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    try:
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (ValueError, IndexError):
        problem = done.stderr.decode(errors="replace").strip()[-300:]
        raise Unavailable(f"{python} does not work: {problem}; mend it, or use --toolchain pinned") from None


class Local:
    """An agent that is a child process."""

    def __init__(self, env: dict[str, str]) -> None:
        self._env = env
        self.gpu_access: str | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def connect(self) -> None:
        argv = python_calling("gpumatrix.supervisor.agent:main", sys.executable)
        pipe = subprocess.PIPE
        # In a session of its own, so that it survives whatever kills our process group, and cleans up.
        self._process = subprocess.Popen(
            [argv[0], "-E", "-S", *argv[1:]],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=self._env,
            start_new_session=True,
        )

    def receive(self) -> Iterator[tuple[int, bytes]]:
        assert self._process and self._process.stdout and self._process.stderr
        with selectors.DefaultSelector() as selector, self._process.stdout as out, self._process.stderr as errors:
            selector.register(errors, selectors.EVENT_READ, 2)
            selector.register(out, selectors.EVENT_READ, 1)
            while selector.get_map():
                for key, _ in selector.select():
                    if data := os.read(key.fd, 1 << 18):
                        yield key.data, data
                    else:
                        selector.unregister(key.fileobj)

    def send(self, data: bytes) -> None:
        assert self._process and self._process.stdin
        self._process.stdin.write(data)
        self._process.stdin.flush()

    def hang_up(self) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.close()

    def dispose(self) -> None:
        if self._process:
            self._process.send_signal(signal.SIGCONT)
            self._process.wait()

    def explain_loss(self, stderr: str, greeted: bool) -> str:
        why = f" ({stderr})" if stderr else ""
        return f"the process that supervises the launches died{why}; see `dmesg`, and run again"

    def interact(self, argv: list[str], cwd: str, env: dict[str, str]) -> int:
        return subprocess.call(argv, cwd=cwd, env=self._env | env)
