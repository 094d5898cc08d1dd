"""Keeps an excused failure from hiding a check that follows the tests.

Such a check, in `main`, a hook or a shared tear-down, may never run after a crash, and may set the same exit status as
a failed test. The tests that passed in such an attempt are *unconfirmed*. Before the part can pass, a *confirmation*
runs them again without the excused ones, and must end well.
"""

from collections.abc import Iterable

from gpumatrix.results import Failure
from gpumatrix.verdict.ledger.outcome import AttemptOutcome


class Confirmations:
    def __init__(self, unconfirmed: Iterable[str]) -> None:
        self.unconfirmed = dict.fromkeys(unconfirmed)
        self.is_hopeless = False  # the last one has settled nothing, so the next would not either
        self.may_hide_a_check = bool(self.unconfirmed)

    def take(self, outcome: AttemptOutcome, tests: Iterable[str]) -> None:
        """Takes note of an attempt that has given these tests their results."""
        state, wanted, is_conclusive = outcome.state, set(tests), _is_conclusive(outcome)
        set_the_status = {test for rank in state.ranks for test in rank.unexpected_passes}
        for case in outcome.cases:
            if case.name not in wanted or case.name in outcome.unsettled:
                continue
            if is_conclusive or case.outcome == "failed" or case.name in set_the_status:
                self.unconfirmed.pop(case.name, None)
            elif any(case.name in rank.endings for rank in state.ranks):
                self.unconfirmed[case.name] = None
        self.unconfirmed.update(dict.fromkeys(outcome.unconfirmed))
        has_crashed = not all(rank.finished_tests for rank in state.ranks)
        self.may_hide_a_check |= not is_conclusive and (has_crashed or not state.seen["stock-main"])

    def lack_of_proof(self) -> Failure | None:
        if not self.unconfirmed or not self.is_hopeless:
            return None
        message = "the tests could not be run apart from the excused ones, so those may hide another failure"
        return Failure("exit", message)


def _is_conclusive(outcome: AttemptOutcome) -> bool:
    """Says whether the ranks' exit statuses would have shown a failed check."""
    state = outcome.state
    if not state.framework.streams or outcome.is_overruled:
        return True
    problems = (problem for each in (*state.problems.values(), *state.retried.values()) for problem in each)
    if any(problem["cause"] != "assertion" for problem in problems):  # a worker has died before its tear-downs
        return False
    if not outcome.failures and not outcome.is_tainted and not state.has_unexpected_pass:
        return True
    return all(
        rank.finished_tests and rank.ended_by_itself and (rank.status == 0 or rank.has_explained_status)
        for rank in state.ranks
    )
