"""Yama, the kernel's limit on debuggers. Ubuntu turns it on."""

from __future__ import annotations

import os

SCOPE = "/proc/sys/kernel/yama/ptrace_scope"
_LIFT = "`sudo sysctl kernel.yama.ptrace_scope=0` on the host lifts that"
_LIMITS = {
    "1": "Yama lets gdb attach to ranks, and to xdist workers and forks of pytest, but to no other program that a "
    f"rank starts; {_LIFT}",
    "2": f"Yama lets only root use gdb; {_LIFT}",
    "3": "Yama lets nobody use gdb; set kernel.yama.ptrace_scope=0 in /etc/sysctl.d and reboot the host",
}


def limit() -> str | None:
    """Which native stacks cannot be had, and the remedy. SYS_PTRACE in a container helps root alone."""
    try:
        with open(SCOPE) as file:
            scope = file.read().strip()
    except OSError:
        return None
    return None if os.geteuid() == 0 and scope != "3" else _LIMITS.get(scope)
