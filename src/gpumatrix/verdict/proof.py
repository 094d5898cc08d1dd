"""Green means it ran: what a program and a launch must still show when none of their tests has failed."""

from collections.abc import Sequence

from gpumatrix.errors import plural
from gpumatrix.frameworks import globs
from gpumatrix.matrix import Launch
from gpumatrix.results import Case, Failure
from gpumatrix.results.runs.owed import unpaid
from gpumatrix.supervisor.events import LogMarker
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.ledger.ledger import Ledger

NO_SUCH_CASE = "no case has such a name"


def hidden_failure(state: AttemptState, found: list[Failure], cases: list[Case]) -> Failure | None:
    """Returns a failure that the program's events do not name. It takes the place of those that were `found`."""
    if state.said_it_ran_nothing and all(failure.cause == "exit" for failure in found):
        return Failure("nothing-ran", f"the command ran no test: {' '.join(state.seen['no-tests'][0].line.split())}")
    if found:
        return None
    if case := next((case for case in cases if case.outcome == "failed"), None):
        return Failure(
            "assertion", "failed without a message", next(iter(case.ranks.get("failed", ())), None), case.name
        )
    if state.counts["runs-begun"] > state.counts["runs-ended"]:  # test runners say when they begin, and sum up
        return Failure("exit", "a test program of the command ended in the middle of its tests, without a summary")
    if state.seen["no-summary"]:
        return Failure("nothing-ran", f"{state.seen['no-summary'][0].line} ended without a summary of any test")
    if state.files.report_error:
        return Failure("nothing-ran", f"the command {state.files.report_error}")
    return None


def no_case_ran(state: AttemptState, cases: list[Case]) -> Failure | None:
    """Returns a failure if a program that counts its tests has neither run nor skipped one."""
    if not state.launch.counts_tests or any(case.outcome != "unfinished" for case in cases):
        return None
    return Failure("nothing-ran", f"no case passed: {_why_no_case(state)}")


def lacking_tests(launch: Launch, ledgers: Sequence[Ledger], cases: list[Case]) -> list[Failure]:
    """Returns the reasons to doubt that the tests of a launch without failures have run."""
    states = _states(ledgers)
    if states and (empty := no_case_ran(states[0], cases)):
        return [empty]
    if not any_ran(cases):
        return [Failure("nothing-ran", f"no case passed: {describe_skips(cases) or 'none has a result'}")]
    if unmet := unmet_patterns(launch, cases):
        return unmet
    return lacking_output(launch, ledgers) or lacking_results(cases)


def lacking_output(launch: Launch, ledgers: Sequence[Ledger]) -> list[Failure]:
    if launch.expect and not _has_printed(ledgers, "expect"):
        return [Failure("nothing-ran", f"nothing that it printed matches expect = {launch.expect!r}")]
    return []


def lacking_results(cases: list[Case], is_unlisted: bool = False) -> list[Failure]:
    if is_unlisted:
        return [Failure("exit", "the program did not list its tests, so some may have got no result")]
    if unfinished := [case for case in cases if case.outcome == "unfinished"]:
        return [Failure("exit", f"{plural(len(unfinished), 'test')} got no result, such as {unfinished[0].name}")]
    return []


def unmet_despite_failures(launch: Launch, ledgers: Sequence[Ledger], cases: list[Case]) -> list[Failure]:
    """Returns the unmet `must-pass` patterns for which no failure is the reason."""
    are_all_known = all(ledger.part.name or ledger.knows_its_tests for ledger in ledgers)
    if not are_all_known or all(case.outcome == "skipped" for case in cases):
        return []
    return unmet_patterns(launch, cases)


def still_owed(launch: Launch, cases: list[Case]) -> list[Failure]:
    """Returns a failure for each test that --failed was to run again, and that has neither passed nor failed."""
    narrowing, failures = launch.narrowing, []
    debts = {test: debt for test, debt in narrowing.debts.items() if not _is_waived(launch, test)}
    for test, case in unpaid(debts, cases, narrowing.is_same_code and not narrowing.by_filter).items():
        rank = min(debts[test].ranks.intersection(case.ranks.get("skipped", ())), default=None) if case else None
        since = f"has only been skipped since: {case.message or 'no reason given'}" if case else "has not run since"
        earlier = f"{step} had failed, and this test" if (step := debts[test].step) else "had failed, and"
        remedy = "If it is not meant to run, run the launch without --failed."
        failures.append(Failure("nothing-ran", f"{earlier} {since}", rank, test, remedy=remedy))
    return failures


def _states(ledgers: Sequence[Ledger]) -> list[AttemptState]:
    return [outcome.state for ledger in ledgers for outcome in ledger.outcomes.values()]


def _has_printed(ledgers: Sequence[Ledger], marker: LogMarker) -> bool:
    return any(state.seen[marker] for state in _states(ledgers))


def unmet_patterns(launch: Launch, cases: list[Case]) -> list[Failure]:
    """Returns a failure for each unmet `must-pass` pattern."""
    return [Failure("nothing-ran", f"{claim}: {why}") for claim, why in why_patterns_are_unmet(launch, cases).items()]


def why_patterns_are_unmet(launch: Launch, cases: list[Case]) -> dict[str, str]:
    """Words each unmet `must-pass` pattern, and says why. A test that has failed, or is owed, may still meet it."""
    failed = [case.name for case in cases if case.outcome in ("failed", "unfinished")]
    return {
        f"must-pass {pattern!r} matches no case that passed": why
        for pattern in launch.must_pass
        if pattern not in launch.narrowing.met_before
        and not any(globs.matches_case(pattern, name) for name in failed)
        and (why := _why_not_passed(launch, pattern, cases))
    }


def is_waived_whole(launch: Launch, cases: list[Case]) -> bool:
    """Waivers have skipped each of its tests, and those are all that `must-pass` asks for."""
    if not (cases and launch.must_pass and launch.framework.reports_waived_tests):
        return False
    are_waived = all(case.outcome == "skipped" and _is_waived(launch, case.name) for case in cases)
    return are_waived and not unmet_patterns(launch, cases)


def forbidden_transport(ledger: Ledger) -> Failure | None:
    """Returns a failure for a forbidden line in any attempt, also in a retry."""
    for number, outcome in ledger.outcomes.items():
        for marked in outcome.state.seen["forbid"]:
            message = f"printed what the transport forbids: {marked.line.strip()}"
            return Failure("transport", message, marked.rank, attempt=number)
    return None


def lacking_evidence(launch: Launch, ledgers: Sequence[Ledger]) -> list[Failure]:
    if launch.evidence and not launch.shared_evidence and not _has_printed(ledgers, "evidence"):
        return [Failure("transport", f"no rank printed the transport's evidence {launch.evidence!r}")]
    return []


def has_evidence(launch: Launch, ledgers: Sequence[Ledger]) -> bool | None:
    """True if the launch has printed the transport's evidence, and False if it leaves that to its session."""
    if _has_printed(ledgers, "evidence"):
        return True
    return False if launch.shared_evidence else None


def any_ran(cases: list[Case]) -> bool:
    return any(case.outcome in ("passed", "xfailed") for case in cases)


def _why_no_case(state: AttemptState) -> str:
    launch = state.launch
    if state.framework.streams and not any(rank.tests_started for rank in state.ranks):
        return f"the program ended before its tests; {launch.hint or 'check `args`'}"
    if any(rank.listed for rank in state.ranks) or state.ranks[0].reported:
        return "the program ran none of the tests that it selects; check `args`"
    selector = f"filter {launch.filter!r}" if launch.filter else "the program"
    hint = f"; {launch.hint}" if launch.hint and not launch.narrowing.by_filter else ""
    return f"{selector} selects no test{hint}"


def _why_not_passed(launch: Launch, pattern: str, cases: list[Case]) -> str | None:
    """Says why a pattern is unmet. A case that passed meets it, and so do waivers for its cases."""
    concerned = [case for case in cases if globs.matches_case(pattern, case.name)]
    names = [case.name for case in concerned] or [pattern]
    if any(case.outcome == "passed" for case in concerned) or all(_is_waived(launch, name) for name in names):
        return None
    if any(case.outcome == "xfailed" and (launch.accept_xfail or launch.waiver_for(case.name)) for case in concerned):
        return None
    return describe_skips(concerned) or NO_SUCH_CASE


def _is_waived(launch: Launch, name: str) -> bool:
    return any(globs.matches_case(glob, name) for glob in launch.skipped_tests)


def describe_skips(cases: list[Case]) -> str:
    cases = [case for case in cases if case.outcome != "unfinished"]
    if not cases:
        return ""
    reasons = list(dict.fromkeys(case.message or "no reason given" for case in cases))
    outcomes = " or ".join(sorted({case.outcome for case in cases}))
    return f"{len(cases)} {outcomes} ({'; '.join(reasons[:3])})"
