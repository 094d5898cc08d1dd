"""Green means it ran: what a launch without failures must still show."""

from gpumatrix.frameworks import globs
from gpumatrix.matrix import Launch
from gpumatrix.results import Case, Failure
from gpumatrix.verdict.history import History


def said_it_ran_nothing(history: History) -> Failure | None:
    """Test runners say so when they find no test, and most then exit with 0."""
    sighting = next(iter(history.seen["no-tests"]), None)
    if sighting is None or history.seen["some-tests"] or history.files.reported:
        return None
    return Failure("nothing-ran", f"the command ran no test: {sighting.line.strip()}")


def nothing_ran(history: History, cases: list[Case]) -> Failure | None:
    launch = history.launch
    if history.files.report_error:
        return Failure("nothing-ran", f"the command {history.files.report_error}")
    if not _any_ran(cases):
        return Failure("nothing-ran", f"no case passed: {_skips(cases) or _why_no_case(history)}")
    for pattern in launch.must_pass:
        if why := _why_not_passed(launch, pattern, cases):
            return Failure("nothing-ran", f"must-pass {pattern!r} matches no case that passed: {why}")
    if launch.expect and not history.seen["expect"]:
        return Failure("nothing-ran", f"nothing that it printed matches expect = {launch.expect!r}")
    return None


def wrong_transport(history: History) -> Failure | None:
    if forbidden := next(iter(history.seen["forbid"]), None):
        return Failure("transport", f"printed what the transport forbids: {forbidden.line.strip()}", forbidden.rank)
    if history.launch.evidence and not history.seen["evidence"]:
        return Failure("transport", f"no rank printed the transport's evidence {history.launch.evidence!r}")
    return None


def _any_ran(cases: list[Case]) -> bool:
    return any(case.outcome in ("passed", "xfailed") for case in cases)


def _why_no_case(history: History) -> str:
    if history.framework.streams and not any(rank.tests_started for rank in history.ranks):
        return "the program ended before its tests; check `args`"
    if history.launch.filter:
        return f"filter {history.launch.filter!r} selects no test"
    return "the program selects no test"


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
    if not cases:
        return ""
    reasons = list(dict.fromkeys(case.message or "no reason given" for case in cases))
    return f"{len(cases)} skipped ({'; '.join(reasons[:3])})"
