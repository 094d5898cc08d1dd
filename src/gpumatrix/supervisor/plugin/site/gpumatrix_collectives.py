"""Reads this process's collectives from torch's flight recorder, and tells the supervisor of them.

It adds no collective, and changes none. A thread of its own also tells where the main thread waits.
"""

from __future__ import annotations

import _thread
import atexit
import inspect
import linecache
import math
import os
import re
import sys
import time
import weakref
from itertools import takewhile
from pickle import loads
from typing import TYPE_CHECKING, Any, Callable, Iterable

if TYPE_CHECKING:
    from types import FrameType

    from gpumatrix.supervisor.plugin.site import gpumatrix_process as process
else:
    process = sys.modules["gpumatrix_process"]

TICK = 0.25  # seconds between two looks
WAITING_SECONDS = 1.5  # without a move, after which the main thread counts as waiting
# Reading the recorder costs as much for one new call as for all 2,000. Pauses between two readings, in such costs:
USUAL_PAUSE, SHORTEST_PAUSE = 100, 20
NEARLY_FULL = 1200  # calls
_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_FIRST_WITH_TRUE_COUNTS = (2, 6)  # before it, a batch of sends counts as a collective
_BLOCKING_FILE = re.compile(r"/torch/distributed/(distributed_c10d|rendezvous)\.py$")
_BLOCKING_LINE = re.compile(r"\.wait\(\)|\.(item|cpu|tolist|run_backward)\(|synchronize\(")
_sleep, _monotonic, _process_time = time.sleep, time.monotonic, time.process_time


def install(c10d: Any) -> None:
    if not hasattr(c10d, "_new_process_group_helper"):
        return
    recorder, create, rendezvous = _Recorder(c10d), c10d._new_process_group_helper, c10d.rendezvous

    def create_and_follow(*arguments: Any, **options: Any) -> Any:
        given = inspect.signature(create).bind(*arguments, **options).arguments
        recorder.start(given.get("timeout"))
        created = process.now()
        made = create(*arguments, **options)
        recorder.follow(made[0], given, created)
        return made

    def rendezvous_and_follow(*arguments: Any, **options: Any) -> Any:
        recorder.start(options.get("timeout"))
        return rendezvous(*arguments, **options)

    c10d._new_process_group_helper, c10d.rendezvous = create_and_follow, rendezvous_and_follow


class _Group:
    def __init__(self, number: int, name: str, group: Any, created: float) -> None:
        self.number, self.name, self.created = number, name, created
        self.reference = weakref.ref(group)
        self.has_left = False


class _Recorder:
    def __init__(self, c10d: Any) -> None:
        self._c10d, self._pid = c10d, 0
        self._lock = _thread.allocate_lock()  # held while torch is asked
        self._dumps: dict[str, Callable[..., bytes]] = {}
        self._groups: dict[str, list[_Group]] = {}  # by name, which the next world uses again
        self._next_records: dict[str, int] = {}  # by backend
        self._status: dict[str, Any] = {}  # at the last reading
        self._pending: list[tuple[int, str, int]] = []  # the group, backend and number of each unfinished call
        self._world, self._timeout, self._count = "", math.inf, 0
        self._read_at = self._cost = self._looked_at = 0.0
        self._main_thread, self._is_over = _thread.get_ident(), False
        os.register_at_fork(
            before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._forget_parent
        )
        process.before_failure.append(self._read_now)
        process.before_end.append(self._end)
        process.after_test.append(self._read_if_due)
        process.after_task.append(self._read_after_task)
        atexit.register(self._end)

    def _forget_parent(self) -> None:
        self._groups, self._dumps, self._main_thread = {}, {}, _thread.get_ident()
        self._lock.release()

    def start(self, timeout: Any) -> None:
        if not self._c10d.is_initialized():
            self._timeout = timeout.total_seconds() if hasattr(timeout, "total_seconds") else math.inf
        if self._pid != os.getpid():
            self._pid = os.getpid()
            _thread.start_new_thread(self._watch, ())
            process.report_uncaught_exceptions()

    def follow(self, group: Any, given: dict[str, Any], created: float) -> None:
        backends = [name for name in _DUMPS if name in str(given["backend"]) or str(given["backend"]) == "undefined"]
        if not isinstance(group, self._c10d.ProcessGroup) or not backends or given["group_size"] < 2:
            return
        ranks = list(given["global_ranks_in_group"] or range(given["group_size"]))
        is_world = not self._c10d.is_initialized()
        self._world = _name_of(given["store"]) if is_world else self._world
        with self._lock:
            self._dumps.update(self._dumps_of(backends))
            self._count += 1
            followed = _Group(self._count, str(given["group_name"]), group, created)
            self._groups.setdefault(followed.name, []).append(followed)
        process.tell(
            "joined",
            group=followed.number,
            key=f"{self._world} {followed.name} {ranks}",
            ranks=ranks,
            number=ranks[given["group_rank"]],
            is_world=is_world,
            timeout=given["timeout"].total_seconds() if given.get("timeout") else 1800.0,
            is_recorded=any(name in self._dumps for name in backends),
        )

    def _dumps_of(self, backends: list[str]) -> dict[str, Callable[..., bytes]]:
        """These names are private to torch, and not in every version."""
        torch = sys.modules["torch"]
        sizes = (os.environ.get(name) for name in ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"))
        if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _FIRST_WITH_TRUE_COUNTS or "0" in sizes:
            return {}
        native = torch._C._distributed_c10d
        return {name: getattr(native, _DUMPS[name]) for name in backends if hasattr(native, _DUMPS[name])}

    # In the main thread

    def _read_now(self) -> None:
        with self._lock:
            self._read(self._statuses())

    def _read_if_due(self) -> None:
        if _monotonic() - self._looked_at > TICK:
            self._looked_at = _monotonic()
            with self._lock:
                if self._is_due(status := self._statuses()):
                    self._read(status)

    def _read_after_task(self) -> None:
        """A pool may end its worker as soon as it has that worker's result."""
        if _thread.get_ident() == self._main_thread:
            self._looked_at = 0
            self._read_if_due()

    def _end(self) -> None:
        """The thread must not be in torch while Python shuts down."""
        with self._lock:
            if not self._is_over:
                self._is_over = True
                self._read(self._statuses())

    # In the thread

    def _watch(self) -> None:
        place: object = None
        since = cpu_since = told_at = 0.0
        while True:
            _sleep(TICK)
            with self._lock:
                if self._is_over:
                    return
                status, frame = self._statuses(), sys._current_frames().get(self._main_thread)
                now, before = _monotonic(), place
                place = (status, id(frame), frame and frame.f_lasti)
                if place != before:
                    if told_at > since:
                        process.tell("waiting", wait=None)
                    since, cpu_since = now, _process_time()
                if frame and now - since > WAITING_SECONDS and now - told_at > 1 and _may_wait(status, frame):
                    told_at = now
                    self._tell_of_wait(status, frame, now - since, (_process_time() - cpu_since) / (now - since))
                elif self._is_due(status) and not any(map(_is_pending, status.get("nccl", {}).values())):
                    self._read(status)  # with NCCL at work, that would query events, which a graph's capture forbids
                del frame

    def _tell_of_wait(self, status: dict[str, Any], frame: FrameType, seconds: float, load: float) -> None:
        torch, threading = sys.modules["torch"], sys.modules.get("threading")
        if (
            is_on_gpu := "nccl" in self._dumps and torch.cuda.is_initialized()
        ):  # or this thread would open the first GPU
            for device in filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())):
                torch.cuda.set_device(device)
        self._read(status)
        frames = _frames_from(frame)
        in_torch = [each[0] for each in frames if _BLOCKING_FILE.search(each[1]) and not each[0].startswith("_")]
        wait = {
            "seconds": seconds,
            "call": in_torch[-1] if in_torch else None,
            "pending": self._pending,
            "timeout": self._timeout,
            "is_blocked": _is_blocked(frame),
            "is_for_a_message": bool(in_torch) and in_torch[0] in ("send", "recv") and load < 0.1 and not is_on_gpu,
            "is_alone": not threading or threading.active_count() == 1,
        }
        process.tell("waiting", wait=wait, callers=_callers(frames))

    # In either, with the lock

    def _statuses(self) -> dict[str, Any]:
        return {name: loads(dump(False, False, False)).get("pg_status", {}) for name, dump in self._dumps.items()}

    def _is_due(self, status: dict[str, Any]) -> bool:
        if status == self._status and not self._newly_left():
            return False
        pause = SHORTEST_PAUSE if _calls_in(status) - _calls_in(self._status) > NEARLY_FULL else USUAL_PAUSE
        return _monotonic() - self._read_at > pause * self._cost

    def _newly_left(self) -> list[_Group]:
        living = (each[-1] for each in self._groups.values() if not each[-1].has_left)
        older = [group for each in self._groups.values() for group in each[:-1]]
        return older + [each for each in living if self._is_over or each.reference() not in self._c10d._world.pg_map]

    def _read(self, status: dict[str, Any]) -> None:
        started, left = time.thread_time(), self._newly_left()
        # A call shows in the status a moment before it is recorded, so one that is pending may have been missed.
        changed = [
            backend
            for backend, groups in status.items()
            if groups != self._status.get(backend, {}) or any(map(_is_pending, groups.values()))
        ]
        if not changed and not left:
            self._status = status
            return
        calls: list[Any] = []
        has_gap = False
        for backend in changed:
            self._pending = [call for call in self._pending if call[1] != backend]
            entries = loads(_without_inductor(self._dumps[backend])).get("entries", [])
            has_gap |= self._take(backend, entries, calls)
        if changed:
            self._status, self._read_at, self._cost = status, _monotonic(), time.thread_time() - started
        for group in left:
            group.has_left = True
        self._groups = {name: each[-1:] for name, each in self._groups.items()}
        process.tell("collectives", calls=calls, left=[group.number for group in left], has_gap=has_gap)

    def _take(self, backend: str, entries: list[dict[str, Any]], calls: list[Any]) -> bool:
        """Adds the new collectives to `calls`, and says whether the recorder has already dropped some."""
        first_new, main = self._next_records.get(backend, 0), str(self._main_thread)
        for entry in entries:
            if entry["record_id"] < first_new and entry["retired"]:
                continue
            name, clock = entry["profiling_name"].partition(":")[2], entry["time_created_ns"] / 1e9
            groups = [each for each in self._groups.get(entry["process_group"][0], ()) if each.created <= clock]
            if entry["is_p2p"] or name == "coalesced" or name.endswith("_oop") or not groups:
                continue
            call = (groups[-1].number, backend, entry["collective_seq_id"])
            if not entry["retired"] and entry["state"] != "completed":
                self._pending.append(call)
            if entry["record_id"] >= first_new:
                frames = ((each["name"], each["filename"], each["line"]) for each in entry.get("frames", ()))
                is_of_main = entry.get("thread_id", main) == main
                calls.append((*call, clock, name, *_type_and_size(entry), is_of_main, _callers(frames)))
        self._next_records[backend] = entries[-1]["record_id"] + 1 if entries else first_new
        return bool(entries) and entries[0]["record_id"] > first_new


def _without_inductor(dump: Callable[..., bytes]) -> bytes:
    """To name a call's frames, torch asks itself for `_inductor`. That would import it, which takes half a second."""
    torch, thread = vars(sys.modules["torch"]), _thread.get_ident()
    if not (lazily := torch.get("__getattr__")):
        return dump(True, True, False)

    def unless_inductor(name: str) -> Any:
        if name == "_inductor" and _thread.get_ident() == thread:
            raise AttributeError(name)
        return lazily(name)

    torch["__getattr__"] = unless_inductor
    try:
        return dump(True, True, False)
    finally:
        torch["__getattr__"] = lazily


def _name_of(store: Any) -> str:
    """What the members of one world have in common."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "port", None) or getattr(store, "path", None) or type(store).__name__)


def _is_pending(status: dict[str, Any]) -> bool:
    return int(status["last_enqueued_collective"]) > int(status["last_completed_collective"])


def _calls_in(status: dict[str, Any]) -> int:
    return sum(int(group["last_enqueued_collective"]) for groups in status.values() for group in groups.values())


def _may_wait(status: dict[str, Any], frame: FrameType) -> bool:
    has_pending = any(_is_pending(group) for groups in status.values() for group in groups.values())
    return has_pending or bool(_BLOCKING_FILE.search(frame.f_code.co_filename))


def _is_blocked(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_timed = frame.f_code.co_name in ("monitored_barrier", "_store_based_barrier")
    is_in_wait = not process.is_standard(file) and _BLOCKING_LINE.search(linecache.getline(file, frame.f_lineno))
    return not is_timed and bool(_BLOCKING_FILE.search(file) or is_in_wait)


def _type_and_size(entry: dict[str, Any]) -> tuple[str, int]:
    for side in ("input", "output"):
        if entry[f"{side}_dtypes"]:
            return entry[f"{side}_dtypes"][0], sum(map(math.prod, entry[f"{side}_sizes"]))
    return "", 0


def _frames_from(frame: FrameType | None) -> list[tuple[str, str, int]]:
    frames = []
    while frame:
        if not frame.f_code.co_filename.startswith(process.HERE):
            frames.append((frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames


def _callers(frames: Iterable[tuple[str, str, int]]) -> tuple[tuple[str, str, int], ...]:
    """The frames outside the installed packages, and last the innermost outside torch. The supervisor chooses one."""
    hidden = (f"{sys.modules['torch'].__path__[0]}/", process.HERE)
    in_test = takewhile(lambda frame: "/_pytest/" not in frame[1], frames)  # the rest are many, and none is the user's
    outside = [frame for frame in in_test if not frame[1].startswith(hidden) and not process.is_standard(frame[1])]
    return (*[frame for frame in outside if "-packages/" not in frame[1]], *outside[:1])
