"""The verdict on one launch."""

from gpumatrix import globs
from gpumatrix.matrix import Launch
from gpumatrix.results import Case, Failure, LaunchResult
from gpumatrix.verdict import cases, stacks
from gpumatrix.verdict.failures import contradiction, failures
from gpumatrix.verdict.history import History
from gpumatrix.verdict.remedies import remedy_for

MOST_FAILURES = 200  # that are kept with their texts; every failed case is kept


def judge(history: History) -> LaunchResult:
    launch = history.launch
    result = LaunchResult(launch.name, launch.ranks, "cancelled", round(history.seconds, 3), kind=launch.kind)
    interrupted = history.stopped is not None and history.stopped["reason"] == "cancelled"
    if not history.whole or history.other["error"]:
        result.reason = "its events were cut off or damaged"
        return result
    found = failures(history)
    result.cases = cases.merge(history, found)
    result.logs = sorted(each["file"] for each in history.other["log"])
    result.notes = list(dict.fromkeys(each["text"] for each in history.other["note"]))
    if interrupted:
        result.reason = "the run was interrupted"
        return result
    if launch.kind == "command" and not launch.junit:
        result.cases = [Case(launch.name, "passed", result.seconds)]
    real = _apply_test_waivers(history, found, result)
    result.failures = _with_hidden_failures(history, real, result.cases, excused=len(real) < len(found))
    result.status = "failed" if result.failures else "passed"
    if result.failures:
        _explain(history, result)
    _apply_launch_waiver(launch, result)
    return result


def _with_hidden_failures(history: History, found: list[Failure], merged: list[Case], excused: bool) -> list[Failure]:
    empty = _command_ran_nothing(history)
    if empty and all(failure.cause == "exit" for failure in found):
        return [empty]
    if found:
        return found[:MOST_FAILURES]
    for case in (case for case in merged if case.outcome == "failed"):
        return [Failure("assertion", "failed without a message", next(iter(case.ranks["failed"]), None), case.name)]
    hidden = contradiction(history, excused) or _nothing_ran(history, merged) or _wrong_transport(history)
    return [hidden] if hidden else []


def _command_ran_nothing(history: History) -> Failure | None:
    """Test runners say so when they find no test, and most then exit with 0."""
    if history.launch.kind != "command":
        return None
    if history.seen["no-tests"] and not (history.seen["some-tests"] or history.files.reported):
        return Failure("nothing-ran", f"the command ran no test: {history.seen['no-tests'][0]['line'].strip()}")
    return None


def _nothing_ran(history: History, merged: list[Case]) -> Failure | None:
    launch = history.launch
    if history.files.report_error:
        return Failure("nothing-ran", f"the command {history.files.report_error}")
    ran = [case.name for case in merged if case.outcome in ("passed", "xfailed")]
    if not ran:
        selected = f"filter {launch.filter!r}" if launch.filter else "the program"
        started = launch.kind == "command" or any(rank.tests_started for rank in history.ranks)
        empty = f"{selected} selects no test" if started else "the program ended before its tests; check `args`"
        return Failure("nothing-ran", f"no case passed: {_skips(merged) or empty}")
    for pattern in launch.must_pass:
        concerned = [case for case in merged if globs.matches_case(pattern, case.name)]
        if any(case.outcome in ("passed", "xfailed") for case in concerned):
            continue
        names = [case.name for case in concerned] or [pattern]
        if not all(any(globs.matches_case(glob, name) for glob in launch.skipped_tests) for name in names):
            why = _skips(concerned) or "no case has such a name"
            return Failure("nothing-ran", f"must-pass {pattern!r} matches no case that passed: {why}")
    if launch.expect and not history.seen["expect"]:
        return Failure("nothing-ran", f"nothing that it printed matches expect = {launch.expect!r}")
    return None


def _skips(merged: list[Case]) -> str:
    reasons = "; ".join(list(dict.fromkeys(case.message or "no reason given" for case in merged))[:3])
    return f"{len(merged)} skipped ({reasons})" if merged else ""


def _wrong_transport(history: History) -> Failure | None:
    for event in history.seen["forbid"]:
        return Failure("transport", f"printed what the transport forbids: {event['line'].strip()}", event["rank"])
    if history.launch.evidence and not history.seen["evidence"]:
        return Failure("transport", f"no rank printed the transport's evidence {history.launch.evidence!r}")
    return None


def _explain(history: History, result: LaunchResult) -> None:
    first = result.failures[0]
    result.cause, result.rank, result.test = first.cause, first.rank, first.test
    result.stacks = stacks.group(history, first.test if first.cause != "hang" else history.current_test())
    logs = {each["rank"]: each for each in history.other["log"] if each["tail"]}
    for failure in result.failures:
        by_launcher = "launcher" in failure.message or "spawned" in failure.message
        choices = [None, 0] if by_launcher else [failure.rank if failure.rank is not None else 0, 0, None]
        if log := next((logs[each] for each in choices if each in logs), None):
            failure.log, failure.log_tail = log["file"], log["tail"]
        failure.remedy = remedy_for(f"{failure.message}\n{failure.log_tail}")
    if result.kind == "command" and not history.launch.junit:
        result.cases = [Case(result.name, "failed", result.seconds, message=first.message)]


def _apply_test_waivers(history: History, found: list[Failure], result: LaunchResult) -> list[Failure]:
    """The failures that no waiver expects. Only an assertion can be expected: a crash or a hang loses other tests."""
    expected: set[str | None] = set()
    _note_skipped(history.launch, result)
    for case in result.cases:
        if not (waiver := history.launch.expects_to_fail(case.name)):
            continue
        if case.outcome == "passed":
            result.notes.append(f"{case.name} passed, but a waiver expects it to fail: {waiver.reason}")
        elif case.outcome == "failed" and not history.stopped and _only_assertions(found, case.name):
            case.outcome, case.message = "xfailed", f"expected to fail: {waiver.reason}"
            result.notes.append(f"{case.name} failed, as a waiver expects: {waiver.reason}")
            expected.add(case.name)
    return [failure for failure in found if failure.test not in expected]


def _only_assertions(found: list[Failure], test: str) -> bool:
    return all(failure.cause == "assertion" for failure in found if failure.test == test)


def _note_skipped(launch: Launch, result: LaunchResult) -> None:
    for glob, reason in launch.skipped_tests.items():
        if launch.kind == "gtest":  # gtest never sees a waived test, so the glob stands in for it
            result.cases.append(Case(glob, "skipped", message=f"waived: {reason}"))
        if any(globs.matches_case(glob, case.name) for case in result.cases):
            result.notes.append(f"{glob} is skipped by a waiver: {reason}")


def _apply_launch_waiver(launch: Launch, result: LaunchResult) -> None:
    if not (waiver := launch.waiver("xfail")):
        return
    if result.status == "passed":
        result.notes.append(f"passed, but a waiver expects it to fail: {waiver.reason}")
        return
    result.status, result.reason = "skipped", f"failed ({result.cause}), as a waiver expects: {waiver.reason}"
    result.cause = result.rank = result.test = None
    for case in result.cases:
        if case.outcome == "failed":
            case.outcome, case.message = "xfailed", f"expected to fail: {waiver.reason}"
