"""Keeps the runs of all users of a host off each other's GPUs."""

import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from gpumatrix.errors import Unavailable
from gpumatrix.store.locks import Lock

TICKET_SECONDS = 5


class GpuLocks:
    """One lock for each GPU, and a queue of the runs that wait for some."""

    def __init__(self, folder: Path, uuids: Iterable[str]) -> None:
        self.folder = folder
        self._ticket: Path | None = None
        try:
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                folder.chmod(0o1777)
            self._locks = {uuid: Lock(folder / f"{uuid}.lock") for uuid in uuids}
            for uuid in self._locks:
                Lock(self.busy_file(uuid)).close()
        except OSError as error:
            raise Unavailable(
                f"cannot lock GPUs in {folder}: {error.strerror}; set GPUMATRIX_LOCKS to a folder open to all users"
            ) from None

    def busy_file(self, uuid: str) -> Path:
        """Returns the file that the supervisor holds locked for as long as any rank lives."""
        return self.folder / f"{uuid}.busy"

    def take(self, uuids: Collection[str]) -> dict[str, str]:
        """Locks each of these GPUs that can be had. Returns who has, or is next in line for, each of the others."""
        promised = self._promised() if uuids else {}
        refused = {}
        for uuid in uuids:
            if uuid in promised:
                refused[uuid] = promised[uuid]
            elif not self._locks[uuid].take():
                refused[uuid] = self._locks[uuid].holder()
        return refused

    def sign(self, uuids: Iterable[str], who: str) -> None:
        """Writes who holds these GPUs into their locks, for the runs that wait."""
        for uuid in uuids:
            self._locks[uuid].sign(who)

    def release(self, uuids: Iterable[str]) -> None:
        for uuid in uuids:
            self._locks[uuid].release()

    def join_queue(self, uuids: Iterable[str], who: str) -> None:
        """Joins the queue, or renews our place: the ticket of a killed or suspended run expires."""
        self._ticket = self._ticket or self.folder / f"waiting-{time.time_ns()}-{os.urandom(4).hex()}"
        with Lock(self._ticket):
            self._ticket.write_text(f"{who}\n{' '.join(uuids)}", errors="replace")

    def leave_queue(self) -> None:
        if self._ticket:
            self._ticket.unlink(missing_ok=True)
        self._ticket = None

    def _promised(self) -> dict[str, str]:
        """Finds the GPUs for which another run has waited longer than we have, with who that is."""
        found: dict[str, str] = {}
        for ticket in sorted(self.folder.glob("waiting-*")):
            if self._ticket and ticket >= self._ticket:
                break
            with suppress(OSError):
                if time.time() - ticket.stat().st_mtime > TICKET_SECONDS:
                    ticket.unlink()
                who, _, uuids = ticket.read_text(errors="replace").partition("\n")
                wanted = uuids.split() if who else self._locks  # an empty ticket is still being written
                for uuid in wanted:
                    found.setdefault(uuid, who or "another run")
        return found

    def close(self) -> None:
        self.leave_queue()
        for lock in self._locks.values():
            lock.close()
