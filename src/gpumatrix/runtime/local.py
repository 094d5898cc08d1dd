"""Channels whose other end is a child process: the agent itself, or a program that starts it somewhere."""

import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from gpumatrix.store.paths import python_calling
from gpumatrix.supervisor import processes, scratch


class ProcessChannel:
    start_seconds = 600  # the child may have to wait for Slurm's prolog, or to unpack an image

    def __init__(self) -> None:
        self.gpu_access: str | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def _start(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        pipe = subprocess.PIPE
        # In a session of its own, so that it survives whatever kills our process group, and cleans up.
        self._process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True)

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


def agent_command() -> list[str]:
    python, *arguments = python_calling("gpumatrix.supervisor.agent:main", sys.executable)
    return [python, "-E", "-S", *arguments]


def clean_up_after(label: str) -> None:
    """Ends the jobs that a killed agent has left, whose supervisors may be gone too."""
    deadline = time.monotonic() + 10
    while (left := _labelled(label)) and time.monotonic() < deadline:
        processes.send(left, signal.SIGKILL)
        time.sleep(0.05)
    scratch.remove_all(scratch.of_agent(label))


def _labelled(label: str) -> list[int]:
    """Finds an agent's processes, with their descendants, which may have dropped their variables."""
    pids = [pid for pid in processes.parents() if processes.variables(pid).get(scratch.LABEL) == label]
    return pids + [each for pid in pids for each in processes.descendants(pid)]


class LocalChannel(ProcessChannel):
    """The channel to an agent on this host, outside any container."""

    def __init__(self, env: dict[str, str]) -> None:
        super().__init__()
        self._env = env
        self._label = os.urandom(4).hex()

    def connect(self) -> None:
        self._start(agent_command(), self._env | {scratch.LABEL: self._label})

    def command_for_node(self, variables: Mapping[str, str]) -> list[str]:
        settings = [f"{name}={value}" for name, value in {**self._env, **variables}.items()]
        return ["env", "-i", *settings, *agent_command()]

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
