"""Lays the collectives of the members of each process group side by side, and finds where they first differ."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from gpumatrix.supervisor import events
from gpumatrix.supervisor.events import Place

CollectiveEvent = events.GroupJoined | events.Collectives | events.Waiting | events.NcclMismatch

_OF_ONE_SIZE = ("all_reduce", "broadcast", "reduce")
_SPELLINGS = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
_VARIANT = re.compile(r"^_|_(base|coalesced|into_tensor|tensor|single)|sparse_|all_reduce_(?=barrier)")


class Call(NamedTuple):
    name: str
    type: str
    size: int
    test: str | None
    shared_step: str | None
    is_of_main_thread: bool
    place: Place | None
    clock: float

    @property
    def own_test(self) -> str | None:
        """The test whose own code has made the call."""
        return self.test if self.is_of_main_thread and not self.shared_step else None


@dataclass(eq=False)
class Member:
    """One process in one group."""

    id: str
    rank: int  # the launch's own
    is_inner: bool
    number: int  # in its world
    group: "ProcessGroup"
    last: dict[str, int] = field(default_factory=dict)  # the number of its latest call, by backend
    may_have_more: bool = False  # calls that we have not heard of
    has_left: bool = False

    def lacks(self, backend: str, number: int) -> bool:
        return not self.may_have_more and self.last.get(backend, 0) < number


class Difference(NamedTuple):
    """The calls at one place in a group's order. Some members may have none."""

    group: "ProcessGroup"
    backend: str
    number: int
    calls: dict[Member, Call]


@dataclass(eq=False)
class ProcessGroup:
    size: int
    timeout: float
    is_world: bool
    members: dict[int, Member] = field(default_factory=dict)  # by their number
    # The calls that not every member has made yet, or that differ, by backend and number.
    open: dict[tuple[str, int], dict[Member, Call]] = field(default_factory=dict)
    mismatch: Difference | None = None  # the first, in name, type or test
    uneven: Difference | None = None  # the first in size alone, which matters only if it has done harm
    is_certain: bool = True  # that its members are of one world

    def give_up(self) -> None:
        """More processes bear its name than it has ranks, as when several worlds share a store."""
        self.is_certain, self.mismatch, self.uneven = False, None, None
        self.open.clear()

    def take(self, member: Member, backend: str, number: int, call: Call) -> None:
        if not self.is_certain:
            member.may_have_more = True
            return
        member.last[backend], member.may_have_more = number, False
        calls = self.open.setdefault((backend, number), {})
        others, calls[member] = list(calls.values()), call
        if any(_differ(call, other, is_inner=member.is_inner) for other in others):
            self.mismatch = _earlier(self.mismatch, Difference(self, backend, number, calls))
        elif call.name in _OF_ONE_SIZE and any(other.size != call.size for other in others):
            self.uneven = _earlier(self.uneven, Difference(self, backend, number, calls))
        if len(calls) == self.size:
            del self.open[backend, number]

    def unanswered(self) -> Difference | None:
        """Returns the first call that a member has left the group without."""
        if not (gone := [member for member in self.members.values() if member.has_left]):
            return None
        for (backend, number), calls in sorted(self.open.items(), key=lambda each: each[0][1]):
            if any(member.lacks(backend, number) for member in gone):
                return Difference(self, backend, number, calls)
        return None


class Collectives:
    def __init__(self) -> None:
        self.groups: list[ProcessGroup] = []
        self.waits: dict[str, events.Waiting] = {}  # by process
        self.nccl_mismatches: list[events.NcclMismatch] = []  # since the last progress
        self.memberships: dict[str, dict[int, Member]] = defaultdict(dict)  # by process, and its own number for them
        self._by_key: dict[tuple[str, int], ProcessGroup] = {}
        self._holders: dict[str, set[str]] = defaultdict(set)  # the processes that have joined, by key
        self._joins: Counter[tuple[str, int]] = Counter()

    def follow(self, event: CollectiveEvent) -> None:
        match event["event"]:
            case "group-joined":
                self._join(event)
            case "collectives":
                self._take_calls(event)
            case "waiting" if event["wait"]:
                self.waits[event["id"]] = event
            case "waiting":
                self.waits.pop(event["id"], None)
            case "nccl-mismatch":
                self.nccl_mismatches.append(event)

    def _join(self, event: events.GroupJoined) -> None:
        """A suite may make the same group again and again. Each member's Nth is the same one."""
        self._joins[event["key"], event["number"]] += 1
        key = (event["key"], self._joins[event["key"], event["number"]])
        if key not in self._by_key:
            self._by_key[key] = ProcessGroup(len(event["ranks"]), event["timeout"], event["is_world"])
            self.groups.append(self._by_key[key])
        group = self._by_key[key]
        self._holders[event["key"]].add(event["id"])
        if event["is_inner"] and len(self._holders[event["key"]]) > group.size:
            for each in (each for (name, _), each in self._by_key.items() if name == event["key"]):
                each.give_up()
        member = Member(event["id"], event["rank"], event["is_inner"], event["number"], group)
        group.members[member.number] = self.memberships[member.id][event["group"]] = member

    def _take_calls(self, event: events.Collectives) -> None:
        members = self.memberships[event["id"]]
        for member in members.values() if event["has_gap"] else ():
            member.may_have_more |= not member.has_left
        kinds = [(_plain_name(name), *rest) for name, *rest in event["kinds"]]
        for group, backend, number, clock, kind in event["calls"]:
            members[group].group.take(members[group], backend, number, Call._make((*kinds[kind], clock)))
        for group in event["left"]:
            members[group].has_left = True

    def pending_of(self, waiting: events.Waiting) -> Iterator[Difference]:
        """Yields what is known of the collectives that a waiting process has not finished."""
        for number, backend, place in waiting["wait"]["pending"] if waiting["wait"] else ():
            group = self.memberships[waiting["id"]][number].group
            yield Difference(group, backend, place, group.open.get((backend, place), {}))

    def world_of(self, process: str) -> ProcessGroup | None:
        worlds = (each.group for each in reversed(self.memberships[process].values()) if not each.has_left)
        return next((group for group in worlds if group.is_world), None)


def _differ(one: Call, other: Call, is_inner: bool) -> bool:
    """An empty tensor's type says nothing. Nor does the test in which an inner rank happened to come to its call."""
    if one.name != other.name or (one.size and other.size and one.type != other.type):
        return True
    return not is_inner and None not in (one.own_test, other.own_test) and one.own_test != other.own_test


def _earlier(known: Difference | None, new: Difference) -> Difference:
    return known if known and known.number <= new.number else new


@cache
def _plain_name(name: str) -> str:
    """torch has several names for what is one collective to its backend."""
    name = _VARIANT.sub("", name.lower())
    return _SPELLINGS.get(name, name)
