"""Runs gpumatrix as a user would, and looks at what it leaves."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/runner/fixtures"
GPUMATRIX = [sys.executable, "-m", "gpumatrix"]
# The start of a manifest whose Dockerfile is image.txt. The fixture project_images removes its images.
OWN_IMAGE = f'project.name = "throw-away-{os.getpid()}"\nimage.dockerfile = "image.txt"\n'
# For runs that are meant to hang, so that the waits of 10 and 25 s take half as long.
SHORT_WAITS = {"GPUMATRIX_WAIT_SCALE": "0.5"}


def made_up_gpus(count, sm=90, memory=81559, first=0, **state):
    """`state` may hold lost=True, ecc=N, held=MiB for a stranger's process, a compute mode, or `mig` instances."""
    return [
        {"uuid": f"GPU-{first + index:04}", "name": f"Made-up {sm}", "sm": sm, "memory": memory, **state}
        for index in range(count)
    ]


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str
    out: Path

    def __str__(self):
        return f"exit {self.code}\n{self.stdout[-6000:]}\n{self.stderr[-3000:]}"

    __repr__ = __str__

    def record(self, session):
        return json.loads((self.out / session / "run.json").read_text())

    def launches(self, session):
        return {launch["name"]: launch for launch in self.record(session)["launches"]}


class Started:
    """A gpumatrix that is still running."""

    def __init__(self, argv, out, logs, **settings):
        self.out, self._stdout, self._stderr = out, logs.with_suffix(".stdout"), logs.with_suffix(".stderr")
        settings.setdefault("stdin", subprocess.DEVNULL)
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(argv, stdout=stdout, stderr=stderr, **settings)

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    def finish(self, timeout=1500):
        result = Result(self.process.wait(timeout), self.stdout, self._stderr.read_text(errors="replace"), self.out)
        assert "Traceback (most recent call last)" not in result.stderr.partition("gpumatrix: error")[0], result
        return result


class Gpumatrix:
    """Call it with a command line. `run` gets a new --out each time, unless one is given."""

    def __init__(self, scratch):
        self.scratch = scratch
        self.gpu_file = scratch / "gpus.json"
        self.started = []

    def __call__(self, *arguments, timeout=1500, **settings):
        return self.start(*arguments, **settings).finish(timeout)

    def start(self, *arguments, cwd=None, env=None, gpus=None, program=GPUMATRIX, **settings):
        """`gpus` is a list from made_up_gpus. A variable whose value is None is removed."""
        arguments = list(map(str, arguments))
        out = self.scratch / f"out-{len(self.started)}"
        if "--out" in arguments:
            out = Path(cwd or self.scratch, arguments[arguments.index("--out") + 1])
        elif {"run", "repro", "-s"} & set(arguments):
            arguments += ["--out", str(out)]
        variables = {name: value for name, value in os.environ.items() if not name.startswith("GITHUB_")}
        variables |= {"GPUMATRIX_LOCKS": str(self.scratch / "locks"), "GPUMATRIX_BY_NOX": None}
        if gpus is not None:
            self.set_gpus(gpus)
            variables |= {"FAKE_GPUS": self.gpu_file, "PYTHONPATH": FIXTURES / "fakes", "CUDA_VISIBLE_DEVICES": None}
        variables = {name: str(value) for name, value in (variables | (env or {})).items() if value is not None}
        logs = self.scratch / f"log-{len(self.started)}"
        self.started.append(
            Started([*program, *arguments], out, logs, cwd=cwd or self.scratch, env=variables, **settings)
        )
        return self.started[-1]

    def set_gpus(self, gpus):
        partial = self.gpu_file.with_suffix(".partial")
        partial.write_text(json.dumps(gpus))
        partial.replace(self.gpu_file)

    def end_all(self):
        for each in self.started:
            each.process.terminate()
            each.process.wait(30)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return value


def processes_with(text):
    """The pids whose command line holds the text."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if text.encode() in path.read_bytes().replace(b"\0", b" "):
                found.append(int(path.parent.name))
    return found


def containers_of(started):
    """Also those that have stopped."""
    import docker

    label = f"gpumatrix.container={started.process.pid}"
    return docker.from_env().api.containers(all=True, filters={"label": label})


def compile_library(source, path, *flags):
    """From C, with the pinned compiler."""
    from gpumatrix.environment.conda import toolchain

    toolchain.install_on_host("cpp")
    path.parent.mkdir(exist_ok=True)
    compiler = toolchain.address(toolchain.prefix("cpp")) / "bin/gcc"
    subprocess.run([compiler, "-shared", "-fPIC", "-xc", "-", "-o", path, *flags], input=source, text=True, check=True)
    return path


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", str(folder), *identity, *map(str, arguments)], text=True).strip()
