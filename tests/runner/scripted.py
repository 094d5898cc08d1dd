"""Runs gpumatrix in the test's own process, with an agent that starts nothing and answers each job from a script.

All of a run but the supervisor is real: the plan, the scheduler, the attempts, the verdict and the record.
"""

import json
import os
import queue
import re
import shlex
import signal
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from harness import Result
from made_up_ranks import Behaviour, Program, events_of, stream_of

from gpumatrix.cli import execute
from gpumatrix.plan.attempts import Attempt
from gpumatrix.runtime.base import Environment
from gpumatrix.supervisor import launchers
from gpumatrix.supervisor.protocol import STEP, UNKNOWN_MPI

MPIRUN = "/made/up/mpirun"
FACTS = {
    "tools": {"mpi": "5.0.0"},
    "launcher": launchers.DEFAULT.name,
    "other_mpi": "",
    "mpi": {**UNKNOWN_MPI, "mpirun": MPIRUN},
    "packages": {},
    "limits": {},
    "missing": [],
}


def at_turn(turns, number):
    """The last turn repeats."""
    return turns[min(number, len(turns) - 1)]


@dataclass(eq=False)
class Suite:
    """A program with a test framework. Each test has a word for what its last rank does on each of its turns."""

    tests: dict[str, str]  # such as {"S.a": "crashes passes"}
    prints: str = ""
    turns: Counter = field(default_factory=Counter)

    def answer(self, job):
        ranks = job["ranks"] or 1
        tests = [
            Behaviour(name, at_turn(does.split(), self.turns[name]), ranks - 1, lead=0)
            for name, does in self.tests.items()
        ]
        chosen = job["selection_file"] and json.loads(Path(job["selection_file"]).read_text())["tests"]
        runs_for = "first" if job["debugged_rank"] is None else "diagnosis"
        purpose = "listing" if job["list_only"] else runs_for
        program = Program(job["framework"], ranks, tests, set())
        events = list(events_of(program, Attempt(purpose, job["timeout"], chosen), self.turns))
        if job["list_only"]:
            events += [{"event": "rank-ended", "rank": rank, "status": 0} for rank in range(ranks)]
        return events, self.prints


class Plain:
    """A program without a framework. Each of its starts is an exit status of its last rank, or that and its output."""

    def __init__(self, *starts):
        self._starts, self.started = starts, 0

    def answer(self, job):
        start = at_turn(self._starts, self.started)
        status, output = start if isinstance(start, tuple) else (start, "")
        self.started += 1
        statuses = [0] * (job["ranks"] - 1) + [status]
        events = [{"event": "rank-ended", "rank": rank, "status": each} for rank, each in enumerate(statuses)]
        return [*events, {"event": "launcher-ended", "status": abs(status)}], output


def ctest_test(name, command, **properties):
    """One test of CTest's listing. `command` is the name of a scripted program, perhaps after `mpirun -n N`."""
    properties = {"WORKING_DIRECTORY": "/", **properties}
    listed = [{"name": key, "value": value} for key, value in properties.items()]
    return {"name": name, "command": command.split(), "properties": listed}


class ScriptedAgent:
    """Both the runtime and its channel."""

    name, isolated, shares_devices, library = "host", False, True, Path("/made/up")
    gpu_access, start_seconds = None, 5

    def __init__(self, programs, ctest):
        self._programs, self._ctest = programs, ctest
        self._answers = queue.Queue()
        self._held = {}  # answers, until their job is stopped

    async def provide(self, *_):
        return Environment("scripted", "a scripted environment", False, facts=FACTS)

    def channel(self, *_):
        return ScriptedAgent(self._programs, self._ctest)

    def connect(self):
        self._answers.put(b"0 alive\n")

    def receive(self):
        return ((1, data) for data in iter(self._answers.get, None))

    def send(self, data):
        number, _, request = data.partition(b" ")
        if request.startswith(b"{"):
            job = json.loads(request)
            events = self._list_ctest(job) if job["framework"] == STEP else self._start(job)
            answer = b"".join(b"%s %s\n" % (number, line) for line in [*stream_of(events).splitlines(), b"closed"])
            if any(event.get("reason") == "cancelled" for event in events):  # the script wants a signal here
                self._held[number] = answer
                os.kill(os.getpid(), signal.SIGTERM)
            else:
                self._answers.put(answer)
        elif number in self._held:
            self._answers.put(self._held.pop(number))

    def hang_up(self):
        self._answers.put(None)

    def dispose(self):
        pass

    def explain_loss(self, stderr, greeted):
        return "the scripted agent has ended"

    def _start(self, job):
        words = shlex.split(job["shell"]) if job["shell"] else job["argv"]
        (program,) = {self._programs[name] for word in words if (name := Path(word).name) in self._programs}
        events, output = program.answer(job)
        rank = max(job["ranks"] - 1, 0)
        Path(job["log"], f"rank-{rank}.log").write_text(output)
        seen = [
            {"event": "seen", "name": marker, "rank": rank, "line": output}
            for marker, (pattern, _) in job["markers"].items()
            if re.search(pattern, output)
        ]
        return [*seen, *events, {"event": "log", "rank": rank, "file": f"rank-{rank}.log", "tail": output}]

    def _list_ctest(self, job):
        kinds = {name: "plain" if isinstance(each, Plain) else "gtest" for name, each in self._programs.items()}
        programs = {name: (f"/made/up/{name}", kind) for name, kind in kinds.items()} | {"mpirun": (MPIRUN, "launcher")}
        count = len(self._ctest)
        answer = {"listing": {"tests": self._ctest}, "programs": [programs] * count, "absent": [[]] * count}
        Path(json.loads(job["argv"][-1])["answer"]).write_text(json.dumps(answer | {"variables": {}}))
        return [{"event": "launcher-ended", "status": 0}]


class ScriptedRun:
    """Call it with the keys of a launch, the options of `run`, and the scripted programs by their names."""

    def __init__(self, folder, monkeypatch, capsys):
        self._folder, self._monkeypatch, self._capsys = folder / "project", monkeypatch, capsys
        self._out = folder / "out"
        self._folder.mkdir()
        monkeypatch.setenv("GPUMATRIX_CACHE", str(folder / "cache"))
        monkeypatch.setenv("GPUMATRIX_LOCKS", str(folder / "locks"))
        monkeypatch.delenv("GITHUB_ACTIONS", raising=False)

    def __call__(self, keys, *options, ctest=(), waivers="", **programs):
        self.set_up(f'suites.s.launches = {{ name = "a", {keys} }}\nwaivers = [{waivers}]', ctest, programs)
        return self.command("run", "s", "--device", "cpu", "--out", str(self._out), *options)

    def set_up(self, manifest, ctest, programs):
        agent = ScriptedAgent(programs, list(ctest))
        self._monkeypatch.setattr("gpumatrix.runner.run.choose_runtime", lambda *_: (agent, "runtime: scripted"))
        (self._folder / "gpumatrix.toml").write_text(f"build.run = []\n{manifest}")

    def command(self, *arguments):
        code = execute(["-C", str(self._folder), *arguments])
        return Result(code, *self._capsys.readouterr(), self._out)
