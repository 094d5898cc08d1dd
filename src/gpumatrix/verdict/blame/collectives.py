"""Makes failures of the collectives on which ranks disagree, and of their waits."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import takewhile
from posixpath import basename

from gpumatrix.results import Failure, Finding
from gpumatrix.supervisor.protocol import SHORT_WAIT_SECONDS
from gpumatrix.verdict.attempt.collectives import Call, Difference, Member
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.attempt.waits import nccl_mismatch
from gpumatrix.verdict.blame.inner import CONNECTION_LOST
from gpumatrix.verdict.blame.names import name_ranks

TOOL = "collectives"
_TYPES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "Byte": "uint8", "Char": "int8"},
    **{"Short": "int16", "Int": "int32", "Long": "int64", "ComplexFloat": "complex64", "ComplexDouble": "complex128"},
}


def with_differences(state: AttemptState, failures: list[Failure]) -> list[Failure]:
    """Puts each difference before the other failures of its test, and in the place of those that follow from it."""
    troubled = {failure.test for failure in failures} if state.framework.streams else {None} if failures else set()
    for test, difference in differences(state, troubled):
        if _follows_a_failure(state, test, difference):
            continue
        own = [index for index, failure in enumerate(failures) if failure.test == test]
        effects = [failures[index] for index in own if _is_effect(state, failures[index])]
        is_stuck = state.stop_reason == "stuck" and any(failures[index].cause == "hang" for index in own)
        place = own[0] if own else _place_of(state, test, failures)
        failures = [*failures[:place], _failure_of(state, test, difference, is_stuck), *failures[place:]]
        failures = [failure for failure in failures if all(failure is not effect for effect in effects)]
    return failures


def is_of_collectives(failure: Failure) -> bool:
    return failure.finding is not None and failure.finding.tool == TOOL


def _is_effect(state: AttemptState, failure: Failure) -> bool:
    if failure.cause == "hang":
        return state.stop_reason == "stuck" and not (failure.finding and failure.finding.line)
    return bool(CONNECTION_LOST.search(failure.message)) or (failure.group is not None and failure.exit_status == 0)


def _place_of(state: AttemptState, test: str | None, failures: list[Failure]) -> int:
    earlier = set(takewhile(lambda each: each != test, state.ranks[0].endings))
    return next((index for index, failure in enumerate(failures) if failure.test not in earlier), len(failures))


def differences(state: AttemptState, troubled: Collection[str | None]) -> Iterator[tuple[str | None, Difference]]:
    """Yields each group's first difference that counts, with its test.

    Some count only in a `troubled` test, which has failed or is stuck: a test may provoke an error, and expect it.
    """
    for group in state.collectives.groups:
        found = filter(None, (group.mismatch, group.unanswered(), group.uneven))
        for difference in sorted(found, key=lambda each: each.number):
            test = _test_of(state, difference)
            if test in troubled or _is_never_meant(difference):
                yield test, difference
                break


def _follows_a_failure(state: AttemptState, test: str | None, difference: Difference) -> bool:
    """Says whether a member has failed in that test before its call, or without one."""
    for member in difference.group.members.values():
        if member.is_inner:
            own = (each for each in state.inner.failures.get(test, ()) if each["id"] == member.id)
            moments = [each["clock"] for each in own if not CONNECTION_LOST.search(each["message"])]
        else:
            left = state.left_early.get((member.rank, test))
            moments = [left.get("clock", 0)] if left else []
        if any(member not in difference.calls or moment < difference.calls[member].clock for moment in moments):
            return True
    return False


def _failure_of(state: AttemptState, test: str | None, difference: Difference, is_stuck: bool) -> Failure:
    alike: dict[str, list[Member]] = defaultdict(list)
    for _, member in sorted(difference.group.members.items()):
        call = difference.calls.get(member)
        if call or (member.has_left and member.lacks(difference.backend, difference.number)):
            alike[_in_words(call, test)].append(member)
    # First those that have done what the test asks for, as far as can be told.
    sides = sorted(alike.items(), key=lambda side: (side[0].startswith("none"), -len(side[1])))
    first_words, *other_words = (
        words.format(name_ranks([each.number for each in members])) for words, members in sides
    )
    rank, group = _rank_and_group(state, sides[-1][1][0])
    calls = [difference.calls[members[0]] for _, members in sides if members[0] in difference.calls]
    own = [call for call in reversed(calls) if call.test == test]
    function, file, line = next((call.place for call in own if call.place), (None, None, None))
    return Failure(
        "hang" if is_stuck else "assertion",
        f"{first_words}, but {' and '.join(other_words)}",
        rank,
        test,
        file,
        line,
        finding=Finding(TOOL, "collectives differ", function, file, line),
        shared=own[0].shared_step if own and all(call.shared_step for call in own) else None,
        group=group,
    )


def with_waits(state: AttemptState, hang: Failure) -> Failure:
    """Says of a deadlock what NCCL or torch have told."""
    if mismatch := nccl_mismatch(state):
        one, other = ("other ranks" if rank is None else f"rank {rank}" for rank in mismatch["ranks"])
        message = f"NCCL: {mismatch['calls'][0]} on {one}, but {mismatch['calls'][1] or 'none'} on {other}"
        group = max(state.inner.groups, default=None) if not state.launch.has_launcher else None
        finding = Finding(TOOL, "collectives differ")
        return Failure("hang", message, mismatch["ranks"][1], hang.test, finding=finding, group=group)
    if hang.finding:
        return hang
    waits = {process: waiting for process, waiting in state.collectives.waits.items() if waiting["wait"]}
    alike: dict[str, list[int]] = defaultdict(list)
    absent: dict[int, Member] = {}  # those that wait for something else, without having made the call
    for process, waiting in waits.items():
        wait, pending = waiting["wait"], next(state.collectives.pending_of(waiting), None)
        assert wait
        calls = [call for member, call in (pending.calls if pending else {}).items() if member.id == process]
        name, place = (calls[0].name, calls[0].place) if calls else (wait["call"] or "torch", wait["place"])
        number = state.inner.by_id[process]["number"] if process in state.inner.by_id else waiting["rank"]
        alike[f"{name}{_at(place)}"].append(number or 0)
        if pending and state.stop_reason == "stuck":
            others = (each for each in pending.group.members.values() if each.id not in waits)
            absent.update({each.number: each for each in others if each.lacks(pending.backend, pending.number)})
    if not alike:
        return hang
    places = ", ".join(f"{name_ranks(sorted(ranks))} in {words}" for words, ranks in alike.items())
    if not absent:
        return Failure(hang.cause, f"{hang.message}\n{places}", hang.rank, hang.test)
    message = f"{hang.message}\n{places}, which {name_ranks(sorted(absent))} never called"
    rank, group = _rank_and_group(state, absent[min(absent)])
    return Failure(hang.cause, message, rank, hang.test, group=group)


def _rank_and_group(state: AttemptState, member: Member) -> tuple[int, int | None]:
    return (member.number, state.inner.by_id[member.id]["group"]) if member.is_inner else (member.rank, None)


def _is_never_meant(difference: Difference) -> bool:
    """Says whether it fails even a test that has passed."""
    group = difference.group
    if difference is group.uneven:
        return False
    has_gone_unnoticed = difference is group.mismatch and len({call.name for call in difference.calls.values()}) == 1
    is_inner = any(member.is_inner for member in group.members.values())
    may_be_provoked = group.timeout <= SHORT_WAIT_SECONDS or (is_inner and difference is not group.mismatch)
    return has_gone_unnoticed or not may_be_provoked


def _test_of(state: AttemptState, difference: Difference) -> str | None:
    """Returns the first of the tests in which these calls were made. One in a test's own code comes first."""
    rank = state.ranks[next(iter(difference.calls)).rank]
    tests = [call.own_test for call in difference.calls.values() if call.own_test]
    tests = tests or [call.test for call in difference.calls.values() if call.test]
    order = [*rank.endings, *rank.running] if len(set(tests)) > 1 else []
    return min(tests, key=lambda test: order.index(test) if test in order else len(order), default=None)


def _in_words(call: Call | None, test: str | None) -> str:
    """The words have a place for the ranks."""
    if call is None:
        return "none on {}, which had left"
    data = f" of {call.size} {_TYPES.get(call.type, call.type.lower())}" if call.size and call.name != "barrier" else ""
    place = _at(call.place).replace("{", "{{").replace("}", "}}")
    if call.test != test and call.own_test:
        return f"none on {{}}, whose {call.name} in a later test{place} took its place"
    return f"{call.name}{data} on {{}}{place}"


def _at(place: tuple[str, str | None, int | None] | None) -> str:
    return f" ({basename(place[1] or '')}:{place[2]})" if place else ""
