"""The channel to an agent on this host."""

import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from gpumatrix.store.paths import python_calling
from gpumatrix.supervisor import processes, scratch


class Local:
    """An agent that is a child process."""

    def __init__(self, env: dict[str, str]) -> None:
        self._env = env
        self._label = os.urandom(4).hex()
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
            env=self._env | {scratch.LABEL: self._label},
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
            if self._process.wait():
                self._clean_up_after_it()

    def _clean_up_after_it(self) -> None:
        """An agent that was killed has left its jobs, whose supervisors may be gone too."""
        deadline = time.monotonic() + 10
        while (left := self._labelled()) and time.monotonic() < deadline:
            processes.send(left, signal.SIGKILL)
            time.sleep(0.05)
        scratch.remove_all(scratch.of_agent(self._label))

    def _labelled(self) -> list[int]:
        """With their descendants, which may have dropped their variables."""
        pids = [pid for pid in processes.parents() if processes.variables(pid).get(scratch.LABEL) == self._label]
        return pids + [each for pid in pids for each in processes.descendants(pid)]

    def explain_loss(self, stderr: str, greeted: bool) -> str:
        why = f" ({stderr})" if stderr else ""
        return f"the process that supervises the launches died{why}; see `dmesg`, and run again"

    def interact(self, argv: list[str], cwd: str, env: dict[str, str]) -> int:
        return subprocess.call(argv, cwd=cwd, env=self._env | env)
