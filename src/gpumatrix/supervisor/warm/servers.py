"""Lets an agent start the first server of each kind of Python. They end when it does."""

from __future__ import annotations

import os
import socket
import subprocess
from contextlib import ExitStack, suppress

from .. import preload, scratch
from ..loop import server_at
from . import wire

RUN = os.path.join(os.path.dirname(os.path.abspath(__file__)), "run.py")
_GETENV = os.path.join(os.path.dirname(RUN), "getenv.c")


class Servers:
    def __init__(self, cleanup: ExitStack) -> None:
        self.folder = scratch.make_for_agent(cleanup)
        self.listener = server_at(f"{self.folder}/agent")
        self.listener.listen(128)
        self._their_lifeline, self._lifeline = os.pipe()
        self._roots: list[subprocess.Popen[bytes]] = []

    @property
    def pids(self) -> list[int]:
        return [root.pid for root in self._roots if root.poll() is None]

    def start_one(self) -> None:
        """Answers a stand-in. The server itself tells that when it is ready."""
        connection, _ = self.listener.accept()
        with connection, suppress(OSError, EOFError):
            request, _ = wire.receive(connection)
            folder, env = request["folder"], request["env"]
            os.makedirs(f"{folder}/tmp", exist_ok=True)
            env.update(TMPDIR=f"{folder}/tmp", GPUMATRIX_INNER=folder, GPUMATRIX_IS_SERVER="1")
            library = preload.library(_GETENV, env, env.get("PYTHONPYCACHEPREFIX", folder), folder)
            if library:
                env["LD_PRELOAD"] = ":".join(filter(None, [env.get("LD_PRELOAD"), library]))
            descriptors = connection.fileno(), self._their_lifeline
            argv = [*request["argv"], RUN, "server", folder, *map(str, descriptors)]
            nothing = subprocess.DEVNULL
            self._roots.append(
                subprocess.Popen(
                    argv,
                    cwd=request["cwd"],
                    env=env,
                    stdin=nothing,
                    stdout=nothing,
                    stderr=nothing,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
            )

    def leave_to_agent(self) -> None:
        """Call this in a fork of the agent."""
        socket.close(self.listener.detach())
        os.close(self._lifeline)
        os.close(self._their_lifeline)
