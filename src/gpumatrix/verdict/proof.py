"""Green means it ran: what a launch without failures must still show."""

from gpumatrix.errors import plural
from gpumatrix.frameworks import globs
from gpumatrix.matrix import Launch
from gpumatrix.results import Case, Failure
from gpumatrix.verdict.attempt.state import AttemptState


def said_it_ran_nothing(history: AttemptState) -> Failure | None:
    """Test runners say so when they find no test, and most then exit with 0."""
    sighting = next(iter(history.seen["no-tests"]), None)
    ran_some = history.seen["some-tests"] or history.counts["tests"] > history.counts["skipped-tests"]
    if sighting is None or ran_some or history.files.reported:
        return None
    return Failure("nothing-ran", f"the command ran no test: {' '.join(sighting.line.split())}")


def left_in_the_middle(history: AttemptState) -> Failure | None:
    """Test runners also say when they begin, and sum up at their end."""
    if history.counts["runs-begun"] <= history.counts["runs-ended"]:
        return None
    return Failure("exit", "a test program of the command ended in the middle of its tests, without a summary")


def nothing_ran(histories: list[AttemptState], cases: list[Case]) -> Failure | None:
    """`histories` are those of the attempts that ran tests."""
    history, launch = histories[0], histories[0].launch
    if history.files.report_error:
        return Failure("nothing-ran", f"the command {history.files.report_error}")
    if not _any_ran(cases) and not _skips(cases):
        return Failure("nothing-ran", f"no case passed: {_why_no_case(history)}")
    return unproved_by_cases(launch, cases, any(each.seen["expect"] for each in histories))


def unproved_by_cases(launch: Launch, cases: list[Case], printed_expected: bool) -> Failure | None:
    if not _any_ran(cases) and _skips(cases):
        return Failure("nothing-ran", f"no case passed: {_skips(cases)}")
    if unmet := unmet_patterns(launch, cases):
        return unmet[0]
    if launch.expect and not printed_expected:
        return Failure("nothing-ran", f"nothing that it printed matches expect = {launch.expect!r}")
    if unfinished := [case for case in cases if case.outcome == "unfinished"]:
        return Failure("exit", f"{plural(len(unfinished), 'test')} got no result, such as {unfinished[0].name}")
    return None


def unmet_patterns(launch: Launch, cases: list[Case]) -> list[Failure]:
    """Those of `must-pass`. One that matches a failed case has its failure already."""
    failed = [case.name for case in cases if case.outcome == "failed"]
    return [
        Failure("nothing-ran", f"must-pass {pattern!r} matches no case that passed: {why}")
        for pattern in launch.must_pass
        if pattern not in launch.met_before
        and not any(globs.matches_case(pattern, name) for name in failed)
        and (why := _why_not_passed(launch, pattern, cases))
    ]


def is_waived_whole(launch: Launch, cases: list[Case]) -> bool:
    """Waivers have skipped each of its tests, and those are all that `must-pass` asks for."""
    if not (cases and launch.must_pass and launch.framework.reports_waived_tests):
        return False
    are_waived = all(case.outcome == "skipped" and _is_waived(launch, case.name) for case in cases)
    return are_waived and not unmet_patterns(launch, cases)


def forbidden_transport(histories: list[AttemptState]) -> Failure | None:
    sighting = next((sighting for each in histories for sighting in each.seen["forbid"]), None)
    if sighting is None:
        return None
    return Failure("transport", f"printed what the transport forbids: {sighting.line.strip()}", sighting.rank)


def wrong_transport(histories: list[AttemptState]) -> Failure | None:
    is_printed = any(each.seen["evidence"] for each in histories)
    return forbidden_transport(histories) or missing_evidence(histories[0].launch, is_printed)


def missing_evidence(launch: Launch, is_printed: bool) -> Failure | None:
    if launch.evidence and not is_printed:
        return Failure("transport", f"no rank printed the transport's evidence {launch.evidence!r}")
    return None


def _any_ran(cases: list[Case]) -> bool:
    return any(case.outcome in ("passed", "xfailed") for case in cases)


def _why_no_case(history: AttemptState) -> str:
    launch = history.launch
    if history.framework.streams and not any(rank.tests_started for rank in history.ranks):
        return f"the program ended before its tests; {launch.hint or 'check `args`'}"
    if any(rank.listed for rank in history.ranks) or history.ranks[0].reported:
        return "the program ran none of the tests that it selects; check `args`"
    selector = f"filter {launch.filter!r}" if launch.filter else "the program"
    hint = f"; {launch.hint}" if launch.hint and not launch.is_narrowed else ""
    return f"{selector} selects no test{hint}"


def _why_not_passed(launch: Launch, pattern: str, cases: list[Case]) -> str | None:
    """None where a case of that name passed, or waivers skip them all."""
    concerned = [case for case in cases if globs.matches_case(pattern, case.name)]
    names = [case.name for case in concerned] or [pattern]
    if _any_ran(concerned) or all(_is_waived(launch, name) for name in names):
        return None
    return _skips(concerned) or "no case has such a name"


def _is_waived(launch: Launch, name: str) -> bool:
    return any(globs.matches_case(glob, name) for glob in launch.skipped_tests)


def _skips(cases: list[Case]) -> str:
    cases = [case for case in cases if case.outcome != "unfinished"]
    if not cases:
        return ""
    reasons = list(dict.fromkeys(case.message or "no reason given" for case in cases))
    return f"{len(cases)} skipped ({'; '.join(reasons[:3])})"
