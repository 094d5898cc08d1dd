"""Proves that a launch's ranks wait for each other for ever. Whatever is in doubt counts as alive.

Samples of stacks cannot tell one long call from a loop of short ones. So gdb puts a breakpoint where each rank's call
would return, and lets them all run. Before that, samples tell a call that waits from one that works.
"""

from __future__ import annotations

import re
import subprocess
import time
from contextlib import closing, suppress
from typing import Generator, Iterable, NamedTuple

from .. import gdb, processes
from ..gdb import LoadedLibraries, is_safe_to_pause
from ..launchers.base import Launcher
from ..protocol import Job
from .wakers import could_be_woken

WATCH_SECONDS = 10
SAMPLES, SAMPLE_SECONDS = 5, 0.1
ANSWER_SECONDS = 60  # for gdb to read a large program
QUIT_SECONDS = 15  # beside ranks that spin on every core
_SYSTEM = re.compile(r"(libc|libpthread|librt|ld|ld-linux[\w-]*)[.-]|\[vdso")
# A thread that is wholly in these waits for work, and calls no MPI of its own accord.
_SERVICE_LIBRARIES = re.compile(r"lib(cuda|nvidia-\w+|gomp|omp|iomp5|(scipy_)?openblas\w*)[.-]")
_PYTHON_WATCHDOG = "faulthandler_thread"  # as of pytest's faulthandler_timeout. It only prints stacks, or exits with 1.
# Inside a call, these move or combine data.
_WORKING = re.compile(r"mem(cpy|move|set)|process_vm_|(read|write)v|(send|recv)msg|_(un)?pack")
_DONE = "gpumatrix: done"


class BlockedCall(NamedTuple):
    """A rank in a blocking call."""

    call: str
    thread: str  # gdb's name for it
    returns_to: list[int]  # addresses


def watch(
    pids: list[int], job: Job, launcher: Launcher, scratch: str, env: dict[str, str], are_all_ranks: bool
) -> Generator[set[str] | None, None, None]:
    """Watches these ranks until the MPI call of one of them returns.

    Yields None whenever the caller should wait a moment, and after WATCH_SECONDS the calls in which they are blocked.
    Ranks that are all in MPI's last call wait for nobody, unless they are only some of their job's.
    """
    program = gdb.find(env)
    if not program or not all(launcher.library.search(processes.read(pid, "maps")) for pid in pids):
        return
    if any(could_be_woken(pid, job, launcher) for pid in pids):
        return
    # A rank that sleeps is in no MPI call, so it is left alone, as is one that the look could harm.
    if not (yield from _all_poll(pids, launcher)) or not all(is_safe_to_pause(pid, program) for pid in pids):
        return
    with processes.kept_running(pids), closing(_Debugger(program, f"{scratch}/deadlock", env)) as debugger:
        waits = yield from _blocked_calls(pids, launcher, debugger)
        calls = {wait.call for wait in waits}
        if len(waits) < len(pids) or (calls == {launcher.last_call} and are_all_ranks):
            return
        if not (yield from _none_returns(waits, debugger, WATCH_SECONDS * job["wait_scale"])):
            return
        if (yield from _all_poll(pids, launcher)):
            while not debugger.has_stopped():
                yield calls


def _blocked_calls(
    pids: list[int], launcher: Launcher, debugger: _Debugger
) -> Generator[None, None, list[BlockedCall]]:
    """Attaches, and returns the calls of the stopped ranks, unless samples show one of them at work.

    A slow call has some rank at work all the time. The first sample may miss it, as gdb stops the ranks one by one.
    """
    settings = ["set non-stop on", "handle all nostop noprint pass", "handle SIGINT nostop noprint pass"]
    # gdb 17 crashes when it is to interrupt an inferior that has no process.
    threads = yield from _stopped_threads(debugger, *settings, *gdb.attaching(pids), "remove-inferiors 1")
    blocked = at_work = 0
    while True:
        waits = [wait for pid in pids if (wait := _blocked_call(pid, threads, launcher))]
        if len(waits) == len(pids):
            blocked += 1
        else:
            at_work += 1
        if blocked == SAMPLES:
            return waits
        if at_work > min(blocked, 1):  # a rank that only polls may be caught in memcpy once
            return []
        yield from debugger.ask("continue -a &")
        deadline = time.monotonic() + SAMPLE_SECONDS
        while time.monotonic() < deadline:
            yield None
        threads = yield from _stopped_threads(debugger, "interrupt -a")


def _stopped_threads(debugger: _Debugger, *commands: str) -> Generator[None, None, dict[int, gdb.Thread]]:
    """Runs commands that stop all threads, and returns those.

    Only in non-stop mode does gdb take commands while threads run. It then hears of their stops one by one.
    """
    yield from debugger.ask(*commands)
    for _ in range(20):
        if "(running)" not in (yield from debugger.ask("info threads")):
            break
    return gdb.threads((yield from debugger.ask(gdb.UNDO_INTERRUPTIONS, gdb.ALL_THREADS)))


def _all_poll(pids: list[int], launcher: Launcher) -> Generator[None, None, bool]:
    """MPI waits by polling, so the main thread of a rank in a call keeps running."""
    before = {pid: _cpu_use(pid) for pid in pids if not launcher.is_waiting_for_launcher(pid)}
    deadline = time.monotonic() + 2
    while before and time.monotonic() < deadline:
        yield None
        before = {pid: activity for pid, activity in before.items() if _cpu_use(pid) == activity}
    return not before


def _cpu_use(pid: int) -> list[str]:
    """The main thread's time on the CPU, and how often it has left it."""
    times = processes.read(pid, f"task/{pid}/stat").rpartition(")")[2].split()[11:13]
    return times + re.findall(r"ctxt_switches:\s*(\d+)", processes.read(pid, "status"))


def _blocked_call(pid: int, threads: dict[int, gdb.Thread], launcher: Launcher) -> BlockedCall | None:
    """The blocking call in which a rank's main thread waits, unless another of its threads could end that wait."""
    libraries = LoadedLibraries(pid)  # a frame names its library only where it has no source line
    own = processes.threads(pid)
    if not own or any(thread not in threads or not threads[thread].frames for thread in own):
        return None
    for thread in set(own) - {pid}:
        if any(frame.function == _PYTHON_WATCHDOG for frame in threads[thread].frames):
            continue
        # One that is wholly in libc serves a timer, or does asynchronous I/O.
        above_libc = [frame for frame in threads[thread].frames if not libraries.has_at(frame.address, _SYSTEM)]
        serves = [libraries.has_at(frame.address, _SERVICE_LIBRARIES, launcher.own_libraries) for frame in above_libc]
        if not serves or not all(serves):
            return None
    frames = threads[pid].frames
    wait = None
    for depth, frame in enumerate(frames):
        if _is_working(frame, libraries, launcher):
            break
        if call := launcher.call_of(frame.function):  # the outermost counts
            wait = BlockedCall(call, threads[pid].name, _return_addresses(frames[depth + 1 :]))
    return wait if wait and wait.returns_to and launcher.blocking_call.fullmatch(wait.call) else None


def _is_working(frame: gdb.NativeFrame, libraries: LoadedLibraries, launcher: Launcher) -> bool:
    """Whether a frame inside a call moves data, or is a function of the program's, such as a reduction operator."""
    if _WORKING.search(frame.function) or launcher.working.search(frame.function):
        return True
    return not libraries.has_at(frame.address, _SYSTEM, launcher.own_libraries)


def _return_addresses(callers: list[gdb.NativeFrame]) -> list[int]:
    """Where a call may return to. With debug information gdb also shows callers that ended in a jump."""
    addresses = []
    for frame in callers[:8]:
        addresses.append(frame.address)
        if not frame.file:
            break
    return list(dict.fromkeys(addresses)) if all(addresses) else []


def _none_returns(waits: list[BlockedCall], debugger: _Debugger, seconds: float) -> Generator[None, None, bool]:
    commands = []
    for wait in waits:
        commands += [f"thread {wait.thread}", *(f"break *{address:#x}" for address in wait.returns_to)]
    answer = yield from debugger.ask(*commands, "continue -a &")
    if len(re.findall(r"Breakpoint \d+ at ", answer)) != sum(len(wait.returns_to) for wait in waits):
        return False
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if debugger.has_stopped():
            return False
        yield None
    return True


class _Debugger:
    def __init__(self, program: str, path: str, env: dict[str, str]) -> None:
        with open(path, "wb") as output:
            self._process = subprocess.Popen(
                gdb.interactive(program), stdin=subprocess.PIPE, stdout=output, stderr=output, env=env
            )
        self._output = open(path, errors="backslashreplace")  # noqa: SIM115
        self._text = ""

    def ask(self, *commands: str) -> Generator[None, None, str]:
        """Runs commands and returns their output, or nothing if gdb ends or takes too long."""
        self._text = ""
        self._send([*commands, f"echo {_DONE}\\n"])
        deadline = time.monotonic() + ANSWER_SECONDS
        while _DONE not in self._read():
            if self._process.poll() is not None or time.monotonic() > deadline:
                return ""
            yield None
        return self._text

    def has_stopped(self) -> bool:
        """Whether anything has happened since the last commands, or has kept them from working."""
        trouble = r"Breakpoint [\d.]+,|received signal|stopped|exited|terminated|Cannot insert|Command aborted"
        return bool(re.search(trouble, self._read())) or self._process.poll() is not None

    def close(self) -> None:
        """gdb must end by itself: a breakpoint that it leaves behind would kill its rank."""
        self._send(["delete", "quit"])
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(QUIT_SECONDS)
        self._output.close()

    def _send(self, commands: Iterable[str]) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write("".join(f"{command}\n" for command in commands).encode())
            self._process.stdin.flush()

    def _read(self) -> str:
        self._text += self._output.read()
        return self._text
