"""Groups the ranks that were in the same place, and says where in a line."""

import re
from collections.abc import Iterable
from posixpath import basename

from gpumatrix.results import StackGroup
from gpumatrix.verdict.history import Event, History

_BLOCKING_CALL = re.compile(r"P?(MPI_[A-Z]\w+)|(nccl[A-Z]\w+|cuda[A-Z]\w+|cu[A-Z]\w+|ucp_\w+)")
_TAIL_CALLED = {"ompi_mpi_finalize": "MPI_Finalize", "ompi_mpi_init": "MPI_Init"}
_POLLING = re.compile(r"MPI_(Test|Iprobe|Improbe|Request_get)|ucp_worker_progress|Query$")
_SYSTEM = re.compile(r"_|\?\?|std::|testing::")
_FRAMEWORK = re.compile(r"/(_pytest|pluggy|xdist|execnet)/|<frozen |/pytest/__main__")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3")


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(set(ranks))
    if len(numbers) > 4 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"ranks {numbers[0]} to {numbers[-1]}"
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def group(history: History, test: str | None) -> list[StackGroup]:
    """`test` is the one in which the launch failed."""
    if not history.stopped or history.stopped["reason"] not in ("timeout", "stranded"):
        return []
    stacks = history.other["stack"]
    missing = [{"rank": number} for number in set(range(len(history.ranks))) - {each["rank"] for each in stacks}]
    groups: dict[tuple[object, ...], StackGroup] = {}
    for stack in stacks + missing:
        place, frames = _place(stack)
        words = ", ".join(filter(None, (_progress(history, stack["rank"], test, bool(place)), place)))
        found = groups.setdefault((stack["rank"] is None, words, *frames[1:]), StackGroup([], words, frames))
        found.files += [stack["file"]] if "file" in stack else []
        if stack["rank"] not in (None, *found.ranks):
            found.ranks = sorted([*found.ranks, stack["rank"]])
    for each in groups.values():
        each.summary = f"{name_ranks(each.ranks) if each.ranks else 'workers'} {each.summary}"
    return sorted(groups.values(), key=lambda each: (-len(each.ranks), each.ranks))


def _progress(history: History, number: int | None, test: str | None, has_place: bool) -> str:
    if number is None:
        return ""
    rank = history.ranks[number]
    if rank.ended:
        return "had exited"
    if rank.test:
        return "" if rank.test == test and has_place else f"in {rank.test}"
    if test in rank.endings:
        return "had left the test"
    if rank.finished_tests:
        return "had finished its tests"
    return "" if has_place else "in no test"


def _place(stack: Event) -> tuple[str, list[str]]:
    """Where a process is, and its frames. Those inside MPI or CUDA are left out: they differ by the moment."""
    native = [[_TAIL_CALLED.get(name) or _plain(name), where] for name, where in stack.get("native", [])]
    calls = [(index, found) for index, (name, _) in enumerate(native) if (found := _BLOCKING_CALL.fullmatch(name))]
    call = calls[-1][1][1] or calls[-1][1][2] if calls else None
    callers = native[calls[-1][0] + 1 :] if calls else native
    own = [frame for frame in callers if not _SYSTEM.match(frame[0])]
    if python := stack.get("python"):
        callers = [frame for frame in python if not _FRAMEWORK.search(frame[1])]
        own = [frame for frame in callers if not _LIBRARY.search(frame[1])]
        call = call or (callers[0][0] if callers and callers[:1] != own[:1] else None)
    own = [frame for frame in own if ":" in frame[1]] or own
    frames = [f"{name} ({basename(where)})" if where else name for name, where in own[:8]]
    if call and not _POLLING.search(call):
        caller = own and (basename(own[0][1]) if ":" in own[0][1] else own[0][0])
        return f"in {call}" + (f", called from {caller}" if caller else ""), frames
    # No line: ranks that spin in the same loop are on different ones.
    return (f"in {own[0][0]} ({basename(own[0][1]).partition(':')[0]})".replace(" ()", "") if own else ""), frames


def _plain(function: str) -> str:
    """Without template arguments and parameters, which can fill a screen."""
    function = function.replace("(anonymous namespace)::", "")
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)", "", function)) != function:
        function = shorter
    return function.partition("<")[0].removesuffix(" const").removeprefix("void ").strip()
