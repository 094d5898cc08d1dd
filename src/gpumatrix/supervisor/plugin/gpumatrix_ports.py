"""Reserves TCP ports. Both the supervisor and the pytest plugin use it."""

from __future__ import annotations

import errno
import random
import socket

# Below the range from which the kernel deals out ports, so that no connection takes one before the test does.
PORTS = range(20000, 32768, 8)  # with gaps, for programs that count on from theirs
_reservations: list[socket.socket] = []


def reserve() -> int:
    """A free port, which no other process of gpumatrix gets while this one lives. The port itself stays unbound."""
    for port in random.SystemRandom().sample(PORTS, 200):
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0gpumatrix-port-{port}")  # such a name is as wide as the port: one network
            with socket.socket() as probe:
                probe.bind(("", port))
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation)
            return port
    raise OSError(errno.EADDRINUSE, "no port is free for MASTER_PORT")
