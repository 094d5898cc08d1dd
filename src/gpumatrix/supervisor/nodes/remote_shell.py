"""Stands in for ssh: asks this node's supervisor to have MPI's daemon started by the supervisor of another node.

The launcher runs it once for each node. Its arguments are a socket, and then ssh's: options, a host and a command.
"""

from __future__ import annotations

import json
import os
import socket
import sys
from itertools import dropwhile


def main(address: str, *arguments: str) -> int:
    host, *command = dropwhile(lambda word: word.startswith("-"), arguments)
    with socket.socket(socket.AF_UNIX) as supervisor:
        supervisor.connect(address)
        request = {"pid": os.getpid(), "host": host, "command": " ".join(command)}
        supervisor.sendall(json.dumps(request).encode() + b"\n")
        line = supervisor.makefile().readline()
    if not line:
        return 255
    ending = json.loads(line)
    sys.stderr.write(ending["complaint"])
    return int(ending["status"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
