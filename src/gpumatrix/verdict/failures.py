"""Finds what went wrong in a launch, and puts the first failure first."""

import re
from collections.abc import Iterator
from dataclasses import replace

from gpumatrix.results import Failure
from gpumatrix.verdict.deaths import Found, first_death, rank_named, signal_name, with_launcher_log
from gpumatrix.verdict.history import History, Rank

LAST = 1 << 62  # in the order of events
_CONNECTION_LOST = re.compile(r"Connection (reset|closed) by (remote )?peer|remote process exited|Broken pipe")


def failures(history: History) -> list[Failure]:
    death = first_death(history)
    found = [*_streamed_problems(history), *_reported_problems(history)]
    if death and death.failure.cause == "exit" and not history.framework.streams:
        found = _attribute(found, death.failure.rank)
    found = _without_effects(history, found, explained=death is not None)
    if death:
        found.append(death)
    if history.stop_reason == "timeout":
        found.append(Found(LAST, _hang(history)))
    return [each.failure for each in sorted(found, key=lambda each: each.order)]


def _streamed_problems(history: History) -> Iterator[Found]:
    has_workers = history.launch.workers is not None
    for (number, test), problems in history.problems.items():
        reported = history.ranks[number].reported.get(test or "")
        if history.framework.report_matches_stream and reported and reported.outcome == "skipped":
            continue  # the stream cannot always tell a skip from a failure; the report can
        first = problems[0]
        failure = Failure(
            cause=first["cause"],
            message="\n".join(problem["message"] for problem in problems),
            rank=None if has_workers else number,
            test=test,
            file=first.get("file"),
            line=first.get("line"),
            details=first.get("details", ""),
            exit_status=first.get("status"),
        )
        yield Found(first["order"], failure)


def _reported_problems(history: History) -> Iterator[Found]:
    """Those that only an XML report shows: either witness is enough."""
    with_problems = {number for number, _ in history.problems}
    for number, rank in enumerate(history.ranks):
        # A report that spells names in its own way only has to agree with the stream as a whole.
        if number in with_problems and not history.framework.report_matches_stream:
            continue
        for failure in _failed_in_report(rank, number):
            if (number, failure.test) not in history.problems:
                yield Found(LAST - 1, failure)
    for failure in _failed_in_report(history.files, None):
        yield Found(0, failure)


def _failed_in_report(rank: Rank, number: int | None) -> Iterator[Failure]:
    for test, ending in rank.reported.items():
        if ending.outcome == "failed":
            yield Failure("assertion", ending.message or "failed", number, test)


def _attribute(found: list[Found], exited: int | None) -> list[Found]:
    """A JUnit file does not say which rank wrote it. A lone failure is that of the rank that exited."""
    if len(found) != 1:
        return found
    (only,) = found
    return [Found(only.order, replace(only.failure, rank=exited))]


def _without_effects(history: History, found: list[Found], explained: bool) -> list[Found]:
    """Losing a peer is an effect, although it may be reported before its cause. It stays where no cause is known."""
    causes = [each for each in found if not _lost_a_peer(history, each.failure)]
    if explained or any(not history.launch.expects_to_fail(each.failure.test) for each in causes):
        return causes
    return found


def _lost_a_peer(history: History, failure: Failure) -> bool:
    return bool(_CONNECTION_LOST.search(failure.message) or history.started_by.peer_lost.search(failure.message))


def _hang(history: History) -> Failure:
    unfinished = [number for number, rank in enumerate(history.ranks) if not rank.done]
    alone = unfinished[0] if len(unfinished) == 1 and history.launch.has_launcher else None
    message = f"still running at the timeout of {history.launch.timeout:g} s"
    return Failure("hang", message, alone, history.current_test())


def contradiction(history: History, excused: bool) -> Failure | None:
    """With no failure in sight, the exit statuses, streams and reports must still agree that all went well.

    `excused`: a waived test failed, which explains an exit status of 1.
    """
    if history.framework.streams:
        if _found_no_test(history):
            return None
        for number, rank in enumerate(history.ranks):
            failure = _wrong_exit(rank, excused) or _wrong_report(history, rank)
            if failure:
                return replace(failure, rank=number, test=rank.test)
    if history.launcher_status == 0 and all(rank.ended_by_itself for rank in history.ranks):
        return None
    return _launcher_failure(history)


def _found_no_test(history: History) -> bool:
    if any(rank.endings or rank.running for rank in history.ranks):
        return False
    return all(rank.status in history.framework.empty_statuses for rank in history.ranks)


def _wrong_exit(rank: Rank, excused: bool) -> Failure | None:
    status = rank.status
    if status is None or rank.taken_down:
        return None
    if not rank.tests_started:
        message = f"exited with status {status} before its first test"
    elif len(rank.endings) < rank.collected:
        message = f"stopped after {len(rank.endings)} of its {rank.collected} tests, with status {status}"
    elif status != 0 and not (status == 1 and excused):
        message = f"exited with status {status}, although none of its tests failed"
    else:
        return None
    return Failure("exit", message, exit_status=status)


def _wrong_report(history: History, rank: Rank) -> Failure | None:
    if rank.status is None or rank.taken_down:
        return None
    if rank.report_error:
        return Failure("exit", f"finished its tests but {rank.report_error}")
    if not _report_confirms_passes(history, rank):
        return Failure("exit", "its report lacks tests that it said had passed")
    return None


def _report_confirms_passes(history: History, rank: Rank) -> bool:
    passed = {test for test, ending in rank.endings.items() if ending.outcome == "passed"}
    if history.framework.report_matches_stream:
        return passed <= rank.reported.keys()
    return not passed or any(ending.outcome == "passed" for ending in rank.reported.values())


def _launcher_failure(history: History) -> Failure:
    status, test = history.launcher_status, history.current_test()
    if status is None:
        return Failure("exit", "some ranks never finished", None, test)
    sighting = next(iter(history.seen["unfinalized"]), None)
    if status < 0:
        failure = Failure("crash", f"the launcher died of {signal_name(-status)}", None, test, exit_status=status)
    elif sighting:
        message = f"{history.started_by.unfinalized}, the launcher says"
        failure = Failure("exit", message, rank_named(history, "unfinalized", sighting))
    else:
        failure = Failure("exit", f"the launcher exited with status {status}", None, test, exit_status=status)
    return with_launcher_log(history, failure)
