"""Judges the start of a program that holds a framework, but has told of no test.

Its `main` may have kept our options from the framework, refused them, or never started the framework. So it is started
again without them. A failure of the first start still counts, unless our options are shown to be its cause.
"""

from dataclasses import replace

from gpumatrix.ctest import properties
from gpumatrix.ctest.consoles import CONSOLES
from gpumatrix.ctest.observed import ObservedRun
from gpumatrix.results import Failure
from gpumatrix.verdict.blame.deaths import with_log
from gpumatrix.verdict.ledger.outcome import AttemptOutcome

REPEATS = 2  # so many more starts with our options must fail as the first did, and the one without them must pass
_NO_VERDICT = Failure("nothing-ran", "the program told of no test")


def is_unheard(outcome: AttemptOutcome) -> bool:
    state = outcome.state
    if state.launch.kind not in CONSOLES or any(failure.cause == "hang" for failure in outcome.failures):
        return False
    return not any(rank.tests_started for rank in state.ranks)


def review(seen: ObservedRun, outcome: AttemptOutcome) -> AttemptOutcome:
    """Judges the start as that of a plain program. It can fail the test, but not pass it."""
    found = [_without_moment(each) for each in outcome.failures if each.finding or each.exit_status != 0]
    found = found or [each for each in seen.bad_endings() if each.cause != "hang"][:1]
    if not found and seen.state.stop_reason:  # we took a rank that ended early for a sign of trouble
        return replace(outcome, failures=[_NO_VERDICT], ignored_framework=True)
    is_excused = seen.test.will_fail or seen.test.pass_expressions
    reviewed = properties.review_failures(seen, replace(outcome, failures=found), [])
    if reviewed.skip_reason is not None and not _printed_failure(seen):
        return reviewed
    failures = reviewed.failures or ([] if is_excused else _printed_failure(seen))
    return replace(outcome, failures=failures or [_NO_VERDICT], ignored_framework=True)


def has_failed(outcome: AttemptOutcome) -> bool:
    return outcome.failures != [_NO_VERDICT]


def have_failed_alike(first: AttemptOutcome, again: AttemptOutcome) -> bool:
    """Which rank is heard first is chance."""
    ways = [{(failure.cause, failure.exit_status) for failure in each.failures} for each in (first, again)]
    return again.ignored_framework and ways[0] == ways[1]


def _without_moment(failure: Failure) -> Failure:
    return replace(failure, message=failure.message.removesuffix(" before its first test"))


def _printed_failure(seen: ObservedRun) -> list[Failure]:
    for rank, text in seen.passages:
        if found := CONSOLES[seen.state.launch.kind].has_failed.search(text):
            failure = Failure("assertion", f"printed: {found[0]}", rank if seen.command.ranks else None)
            return [with_log(seen.state, failure, [rank])]
    return []
