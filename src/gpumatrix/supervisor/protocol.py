"""What crosses the boundary of the environment: a job goes in, events come out, both as lines of JSON."""

from __future__ import annotations

import json
import os
import time
import zlib
from contextlib import suppress
from typing import Any, List, Mapping, Tuple, TypedDict

from .events import End, Event, LogCounter, LogMarker

# A regular expression for each marker, with words of which a match holds one: looking for those is many times quicker.
MarkerPatterns = Mapping[LogMarker, Tuple[str, List[str]]]
# The same for lines that are counted. A match counts as one, or as the number in its group `count`.
CounterPatterns = Mapping[LogCounter, Tuple[str, List[str]]]
STEP = "step"  # the `framework` of a job that is no launch
MAX_MESSAGE = 8000

LONGEST_TURN_SECONDS = 3  # of a loop that keeps time. The rest of a longer one was a suspension, which does not count.
SILENCE_LIMIT = "GPUMATRIX_AGENT_SILENCE"  # this variable has the seconds of silence that count as a hang-up
# A wait that ends by itself within this time is no hang, since a test may be waiting for just that.
SHORT_WAIT_SECONDS = 60
# In the words of a wrapper for inner ranks, these stand for {rank} and {out}.
INNER_RANK, INNER_OUT = "\0rank", "\0out"

# The values of `sanitize`, and the factors by which timeouts grow. `nox -l` needs these without the tools' code.
SANITIZER_SLOWDOWNS = {"memcheck": 10, "racecheck": 20, "initcheck": 10, "synccheck": 10, "valgrind": 20}


class Mpi(TypedDict):
    """What the probe found of an environment's MPI."""

    mpirun: str | None  # its path
    cuda: bool  # it was built with CUDA support
    components: list[str]  # such as pml/ucx; empty where nothing is known
    variables: dict[str, str]  # the settings that the environment's own variables make
    file: dict[str, str]  # what its parameter file sets, as such variables


UNKNOWN_MPI = Mpi(mpirun=None, cuda=False, components=[], variables={}, file={})


class TestSelection(TypedDict):
    """Which of a launch's tests a job is to run. It comes in a file, because there may be many."""

    tests: list[str]
    others: list[str]
    broken: list[str]  # suites whose set-up has failed, which are left out


class UserCode(TypedDict):
    """Where the user's own code lies."""

    folders: list[str]
    tree: str  # the build tree. A compiler cache may have put the path of a neighbouring one into the binaries.
    origins: dict[str, str]  # by the path of a copied or an installed folder: the one in the source


class SanitizerSpec(TypedDict):
    """A sanitizer to run ranks under."""

    tool: str  # a name in sanitizers.SANITIZERS
    program: str  # its path
    rank: int | None  # None: all


class Prompt(TypedDict):
    """The debugged rank is for a person. No timeout runs, and the job lasts as long as the debugger."""

    debugger: str  # its path
    term: str  # the value of TERM
    inner_rank: int | None  # the debugged rank, if it is one that the program starts by itself


class NodeShare(TypedDict):
    """One node's part of a job."""

    node: str  # its name
    address: str  # at which the other nodes reach it; empty where the cluster has no others
    interface: str  # that has this address
    ranks: int  # they follow those of the nodes before
    gpus: str  # the value of CUDA_VISIBLE_DEVICES


class SlurmJob(TypedDict):
    """The allocation that a job runs in, for the steps that its tests start."""

    id: str
    variables: dict[str, str]  # that lead Slurm's commands to its cluster
    other_nodes: list[str]  # which the job must leave to others


class Placement(TypedDict):
    """The nodes of a cluster that a job runs on. Each gets the job, and the first starts the launcher."""

    shares: list[NodeShare]
    node_index: int  # the index of the node that has got this copy
    token: str  # names the job's temporary folders, which have the same path on every node
    has_fabric: bool  # every node has a faster network than TCP's
    job: SlurmJob


class TimeoutAfterMatch(TypedDict):
    """Once the output matches one of the regular expressions, the job has so many seconds left."""

    patterns: list[str]
    seconds: float


class TimeoutSignal(TypedDict):
    """At the timeout the ranks get this signal, and so many seconds to end by themselves."""

    name: str
    seconds: float


class Warm(TypedDict):
    """The job's Python processes tell what they import, and start warm where they can."""

    plans: str  # how the name of the folder with the launch's plans starts
    servers: str  # their folder, which the agent fills in
    runs_all_tests: bool
    has_long_plans: bool  # what the first test imports is loaded too
    why_not: str | None  # all are to start afresh


class _Rare(TypedDict, total=False):
    warm: Warm
    placement: Placement  # on a cluster
    without_mpirun: bool  # we start the ranks ourselves, as torchrun would
    inner_wrapper: list[str]  # the words before each rank that the program starts by itself
    lists_all: bool  # a listing is for a person, so it also has the tests that cannot be dealt out
    notes_endings: bool  # see preload/endings.c
    keeps_transcript: bool  # see output/transcript.py
    parts_stderr: bool  # the transcript has only what the ranks print on stdout
    holds_endings: bool  # the launcher learns of a rank's end only once the others have had time for theirs
    timeout_after_match: TimeoutAfterMatch
    timeout_signal: TimeoutSignal
    processors: int  # its processes are bound to so many
    # What it leaves running lives for as long as another process holds this file's lock, and holds the shared `locks`.
    server_lease: str


class Job(_Rare):
    """All that a supervisor must know to run one launch's ranks, or one step."""

    # What to run
    framework: str  # a launch's framework, or STEP
    argv: list[str]  # the program, or
    shell: str | None  # a shell command
    guarded_shell: str | None  # that command with calls of shell/guards.sh, if it needs any
    cwd: str
    env: dict[str, str]
    unset: list[str]  # globs over the environment's own variables
    path: list[str]  # folders to put in front of PATH

    # How to start the ranks
    launcher: str | None  # a name in launchers.LAUNCHERS; None: the job gets none of its settings
    ranks: int  # 0: the program is started directly
    mpirun_args: list[str]
    mpi_version: str
    mpi: Mpi
    on_gpu: bool
    shares_gpu: bool  # NCCL is to accept several ranks on one GPU

    # How to follow them
    timeout: float
    wait_scale: float  # multiplies the waits before a hang is looked at, proved or stopped
    log: str  # a step's log file; a launch's folder
    markers: MarkerPatterns  # lines to look for in the logs
    counters: CounterPatterns  # lines to count there
    needs_summary: bool  # from any test program that its shell command starts
    junit: list[str]  # globs of the reports that the command writes

    # Which tests to run
    expected_failures: list[str]  # regular expressions for the tests that waivers expect to fail
    selection_file: str | None  # a JSON file with a TestSelection
    catalogue_file: str  # a file in which a listing may leave what later jobs need in order to select a part
    list_only: bool  # the ranks only list their tests
    skip: dict[str, str]  # tests to skip: reasons by regular expression. Those with an empty reason are dropped.

    # Tools
    debugged_rank: int | None  # the rank that runs under a debugger
    prompt: Prompt | None
    sanitizer: SanitizerSpec | None
    wrappers: list[list[str]]  # the words before each rank's program; empty where there are none

    # Output and locks
    followed_ranks: list[int | None]  # the ranks whose output is passed on as it comes; None is the launcher
    user_code: UserCode
    secrets: list[str]
    locks: list[tuple[str, bool]]  # lock files to hold until the last process is gone, and whether alone


def shares_of(job: Job) -> list[NodeShare]:
    """The shares of a job's nodes, if there are several; otherwise none."""
    shares = job["placement"]["shares"] if "placement" in job else []
    return shares if len(shares) > 1 else []


def own_share(placement: Placement) -> NodeShare:
    return placement["shares"][placement["node_index"]]


def nodes_of(job: Job) -> list[str] | None:
    """The node of each rank, or None without a cluster."""
    if "placement" not in job:
        return None
    return [share["node"] for share in job["placement"]["shares"] for _ in range(share["ranks"])]


def own_ranks(job: Job) -> range:
    """The ranks on this node."""
    if not (shares := shares_of(job)):
        return range(job["ranks"] or 1)
    *before, own = shares[: job["placement"]["node_index"] + 1]
    first = sum(share["ranks"] for share in before)
    return range(first, first + own["ranks"])


def shorten(text: str, limit: int = MAX_MESSAGE) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[... {len(text) - limit} characters left out ...]\n{text[-limit // 2 :]}"


def write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


class Emitter:
    """Writes events. The last carries a checksum of all before it, so that a damaged stream cannot pass."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._checksum = 0
        self._pending: list[bytes] = []
        self.start = time.monotonic()  # from which the events count their `t`

    def send(self, event: Event) -> None:
        self(**event)

    def __call__(self, event: str, **details: Any) -> None:
        """Sends any event, unchecked. `send` takes only what events.py defines."""
        line = json.dumps({"event": event, "t": round(time.monotonic() - self.start, 3), **details}).encode() + b"\n"
        self._checksum = zlib.crc32(line, self._checksum)
        self._pending.append(line)
        if len(self._pending) > 500:
            self.flush()

    def flush(self) -> None:
        data, self._pending = b"".join(self._pending), []
        with suppress(BrokenPipeError):  # nobody listens any more, but the ranks must still be ended
            write_all(self._fd, data)

    def finish(self) -> None:
        self._pending.append(json.dumps(End(event="end", checksum=self._checksum)).encode() + b"\n")
        self.flush()


class Lines:
    """Cuts a stream into lines. A line past the limit loses its end."""

    def __init__(self, limit: int = 1 << 24) -> None:
        self._rest = b""
        self._limit = limit

    def feed(self, data: bytes) -> list[bytes]:
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest[: self._limit]
        return lines
