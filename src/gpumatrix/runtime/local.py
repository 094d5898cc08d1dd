"""The channel to an agent on this host."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping

from gpumatrix.runtime.child import Child
from gpumatrix.store.paths import python_calling
from gpumatrix.supervisor import processes
from gpumatrix.supervisor.cleanup import scratch


def agent_command() -> list[str]:
    python, *arguments = python_calling("gpumatrix.supervisor.agent:main", sys.executable)
    return [python, "-E", "-S", *arguments]


def clean_up_after(label: str) -> None:
    """An agent that was killed has left its jobs, whose supervisors may be gone too."""
    deadline = time.monotonic() + 10
    while (left := _labelled(label)) and time.monotonic() < deadline:
        processes.send(left, signal.SIGKILL)
        time.sleep(0.05)
    scratch.remove_all(scratch.of_agent(label))


def _labelled(label: str) -> list[int]:
    """With their descendants, which may have dropped their variables."""
    pids = [pid for pid in processes.parents() if processes.variables(pid).get(scratch.LABEL) == label]
    return pids + [each for pid in pids for each in processes.descendants(pid)]


class Local(Child):
    """An agent that is a child process."""

    def __init__(self, env: dict[str, str]) -> None:
        super().__init__()
        self._env = env
        self._label = os.urandom(4).hex()

    def connect(self) -> None:
        self._start(agent_command(), self._env | {scratch.LABEL: self._label})

    def command_for_node(self, variables: Mapping[str, str]) -> list[str]:
        return [
            "env",
            "-i",
            *(f"{name}={value}" for name, value in {**self._env, **variables}.items()),
            *agent_command(),
        ]

    def dispose(self) -> None:
        if self._process:
            self._process.send_signal(signal.SIGCONT)
            if self._process.wait():
                clean_up_after(self._label)

    def explain_loss(self, stderr: str, greeted: bool) -> str:
        why = f" ({stderr})" if stderr else ""
        return f"the process that supervises the launches died{why}; see `dmesg`, and run again"

    def interact(self, argv: list[str], cwd: str, env: dict[str, str]) -> int:
        return subprocess.call(argv, cwd=cwd, env=self._env | env)
