"""Finds what went wrong in a launch, and puts the first failure first."""

import re
from collections.abc import Iterator
from dataclasses import replace

from gpumatrix.frameworks.inner_ranks import blamed_in
from gpumatrix.results import Failure
from gpumatrix.supervisor.events import COMPILED_IN, Problem
from gpumatrix.supervisor.protocol import shorten
from gpumatrix.verdict.attempt.rank import Rank
from gpumatrix.verdict.attempt.state import AttemptState, Where
from gpumatrix.verdict.blame.deaths import Found, first_death, rank_named, signal_name, with_launcher_log
from gpumatrix.verdict.blame.kernels import with_kernels

LAST = 1 << 62  # in the order of events
_CONNECTION_LOST = re.compile(r"Connection (reset|closed) by (remote )?peer|remote process exited|Broken pipe")
_TERMINATED = re.compile(r"SIGTERM|[Ss]ignal 15\b|\bTerminated\b")


def failures(history: AttemptState) -> list[Failure]:
    death = first_death(history)
    undone = _undone_by_retries(history)
    found = [*_streamed_problems(history, undone | history.problems), *_reported_problems(history)]
    if not history.launch.has_launcher:
        found = [Found(each.order, _with_inner_rank(history, each.failure)) for each in found]
    found = _without_effects(history, found, death)
    if death and not history.framework.streams:
        found, death = _attribute(found, death)
    if death:
        found.append(death)
    hang = _hang(history)
    # A failure in the test, or a retry, is the reason for which its ranks wait in vain.
    is_explained = bool(undone) or any(hang and each.failure.test == hang.test for each in found)
    if hang and not (is_explained and history.stop_reason == "deadlock"):
        found.append(Found(LAST, hang))
    return [each.failure for each in sorted(found, key=lambda each: each.order)]


def retried_by_framework(history: AttemptState) -> list[Failure]:
    """After these, the framework itself has run the test again."""
    return [each.failure for each in _streamed_problems(history, history.retried)]


def _undone_by_retries(history: AttemptState) -> dict[Where, list[Problem]]:
    """A rank that runs a test again without the others is out of step with them, which a hang then shows."""
    if history.stop_reason not in ("timeout", "test-timeout", "deadlock"):
        return {}
    undone = {}
    for (number, test), problems in history.retried.items():
        if any(len(history.retried.get((other, test), ())) != len(problems) for other in range(len(history.ranks))):
            undone[number, test] = problems[:1]
    return undone


def _streamed_problems(history: AttemptState, by_place: dict[Where, list[Problem]]) -> Iterator[Found]:
    has_workers = history.launch.workers is not None
    for (number, test), problems in by_place.items():
        reported = history.ranks[number].reported.get(test or "")
        # The stream cannot always tell a skip from a failure. The report can, but tells only of the last round.
        is_skip = history.framework.report_matches_stream and reported and reported.outcome == "skipped"
        if is_skip and (number, test) not in history.repeated:
            continue
        first = problems[0]
        failure = Failure(
            cause=first["cause"],
            message=shorten("\n".join(problem["message"] for problem in problems)),
            rank=None if has_workers else number,
            test=test,
            file=first.get("file"),
            line=first.get("line"),
            details=first.get("details", ""),
            exit_status=first.get("status"),
        )
        yield Found(first["order"], failure)


def _reported_problems(history: AttemptState) -> Iterator[Found]:
    """Those that only an XML report shows: either witness is enough."""
    with_problems = {number for number, _ in (*history.problems, *history.retried)}
    for number, rank in enumerate(history.ranks):
        # A report that spells names in its own way only has to agree with the stream as a whole.
        if number in with_problems and not history.framework.report_matches_stream:
            continue
        for failure in _failed_in_report(rank, number, with_outside=number not in with_problems):
            if (number, failure.test) not in history.problems:
                yield Found(LAST - 1, failure)
    for failure in _failed_in_report(history.files, None, with_outside=True):
        yield Found(0, failure)


def _failed_in_report(rank: Rank, number: int | None, with_outside: bool) -> Iterator[Failure]:
    for name, message in rank.outside.items() if with_outside else ():
        yield Failure("assertion", message or "failed", number, name)
    for test, ending in rank.reported.items():
        if ending.outcome == "failed":
            yield Failure("assertion", ending.message or "failed", number, test)


def _with_inner_rank(history: AttemptState, failure: Failure) -> Failure:
    """The program is no rank itself, but may have started some."""
    texts = (failure.message, failure.details, history.output_of(failure) or "")
    blamed = blamed_in("\n".join(texts), history.started_by, history.inner_ranks)
    if blamed is None:
        return replace(failure, rank=None)
    if history.framework.streams or (blamed.status or 0) >= 0:
        return replace(failure, rank=blamed.rank)
    message = f"died of {signal_name(-(blamed.status or 0))}"  # here the test is nothing but those ranks
    return replace(failure, cause="crash", message=message, rank=blamed.rank, exit_status=blamed.status)


def _attribute(found: list[Found], death: Found) -> tuple[list[Found], Found | None]:
    """A JUnit file does not say which rank wrote it, or when. Returns the death too, unless the file tells of it."""
    if death.failure.cause == "crash":
        is_told = any(each.failure.cause == "crash" for each in found)
        return found, None if is_told else Found(-1, death.failure)
    if len(found) == 1 and found[0].failure.rank is None:  # a lone failure is that of the rank that exited
        return [Found(found[0].order, replace(found[0].failure, rank=death.failure.rank))], death
    return found, death


def _without_effects(history: AttemptState, found: list[Found], death: Found | None) -> list[Found]:
    """Losing a peer is an effect, although it may be reported before its cause. It stays where no cause is known."""
    causes: dict[str | None, set[int | None]] = {}  # the ranks that have failed otherwise, by test
    for _, failure in found:
        if not _lost_a_peer(history, failure, death) and not history.launch.expects_to_fail(failure.test):
            causes.setdefault(failure.test, set()).add(failure.rank)

    def is_explained(failure: Failure) -> bool:
        if not history.framework.streams:  # nothing tells when it happened, or on which rank
            return death is not None and (death.failure.cause == "crash" or bool(causes))
        if death and death.failure.test == failure.test:
            return True
        dead = death and history.rank_of(death.failure)
        return bool(dead and dead.owes(failure.test or "")) or bool(causes.get(failure.test, set()) - {failure.rank})

    return [each for each in found if not (_lost_a_peer(history, each.failure, death) and is_explained(each.failure))]


def _lost_a_peer(history: AttemptState, failure: Failure, death: Found | None) -> bool:
    if death and not history.framework.streams and _TERMINATED.search(failure.message):
        return True  # a survivor that the launcher, or we, have ended
    return bool(_CONNECTION_LOST.search(failure.message) or history.started_by.peer_lost.search(failure.message))


def _hang(history: AttemptState) -> Failure | None:
    launch = history.launch
    messages = {
        "timeout": f"still running at the timeout of {launch.timeout:g} s",
        "test-timeout": f"no test started or ended for the test-timeout of {history.test_timeout() or 0:g} s",
        "deadlock": "deadlock: every rank waits in a blocking call, and nothing is left that could end the wait",
    }
    if history.stop_reason not in messages:
        return None
    unfinished = [number for number, rank in enumerate(history.ranks) if not rank.done]
    alone = unfinished[0] if len(unfinished) == 1 and launch.has_launcher else None
    hindmost = history.hindmost()
    hang = Failure("hang", messages[history.stop_reason], alone, hindmost.test if hindmost else None)
    return with_kernels(history, hang)


def contradiction(history: AttemptState, excused: bool) -> Failure | None:
    """With no failure in sight, the exit statuses, streams and reports must still agree that all went well.

    `excused`: a waived test failed, which explains an exit status such as 1.
    """
    if history.framework.streams:
        if _found_no_test(history):
            return None
        for number, rank in enumerate(history.ranks):
            if history.has_passed_silently(rank):
                continue
            failure = _wrong_exit(rank, _excused_statuses(history, number, excused)) or _wrong_report(history, rank)
            if failure:
                return replace(failure, rank=number if history.launch.has_launcher else None, test=rank.test)
    if excused and history.stop_reason in ("stranded", "deadlock"):
        return None
    if history.launcher_status == 0 and all(rank.ended_by_itself for rank in history.ranks):
        return None
    return _launcher_failure(history)


def _found_no_test(history: AttemptState) -> bool:
    """A file that skips itself has an ending, although no test was listed."""
    if any(rank.running or (rank.endings and rank.listed != {}) for rank in history.ranks):
        return False
    return all(rank.status in history.framework.empty_statuses for rank in history.ranks)


def _excused_statuses(history: AttemptState, number: int, has_failed_test: bool) -> set[int]:
    """A framework has its statuses for a failed test, and some sanitizers have one of their own for a finding."""
    if history.has_only_skipped(history.ranks[number]):
        return set(history.framework.skip_statuses)
    if not has_failed_test:
        return set()
    tools = {found["tool"] for found in history.findings if found["rank"] == number}
    return {*history.framework.failure_statuses, *(status for tool, status in COMPILED_IN.items() if tool in tools)}


def _wrong_exit(rank: Rank, excused: set[int]) -> Failure | None:
    status = rank.status
    if status is None or rank.taken_down:
        return None
    if not rank.tests_started:
        message = f"exited with status {status} before its first test"
    elif rank.stopped_early:
        tests = rank.listed or [*rank.endings, *rank.passed_over]
        ended = sum(test in rank.endings for test in tests)
        message = f"stopped after {ended} of its {len(tests)} tests, with status {status}"
    elif status != 0 and status not in excused:
        message = f"exited with status {status}, although none of its tests failed"
    else:
        return None
    return Failure("exit", message, exit_status=status)


def _wrong_report(history: AttemptState, rank: Rank) -> Failure | None:
    if rank.status is None or rank.taken_down:
        return None
    if not history.framework.writes_report:
        return None if rank.finished_tests else Failure("exit", "ended without a summary of its tests")
    if rank.lacks_report and history.framework.one_report_suffices and _some_rank_has_a_report(history):
        return None
    if rank.report_error:
        return Failure("exit", f"finished its tests but {rank.report_error}")
    if not _report_confirms_passes(history, rank):
        return Failure("exit", "its report lacks tests that it said had passed")
    return None


def _some_rank_has_a_report(history: AttemptState) -> bool:
    return any(rank.report_error is None for rank in history.ranks)


def _report_confirms_passes(history: AttemptState, rank: Rank) -> bool:
    passed = {test for test, ending in rank.endings.items() if ending.outcome == "passed"}
    if history.framework.report_matches_stream:
        return passed <= rank.reported.keys()
    return not passed or bool(rank.reported)  # one with a skipped subtest is reported as skipped


def _launcher_failure(history: AttemptState) -> Failure:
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
