"""The phrases that all reports share, about failures, launches and sessions."""

import re
from collections import Counter
from collections.abc import Iterator

from gpumatrix.errors import plural
from gpumatrix.reports.failures import distinct_failures, failed_launches
from gpumatrix.results import Failure, LaunchResult, Record
from gpumatrix.verdict.blame.names import name_ranks, with_nodes

MOST_NAMES = 3
MOST_FAILURES = 5  # of one launch, on the terminal and in the step summary
MOST_FIGURES = 12
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Makes visible the characters that XML forbids or a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else f"{int(seconds // 60)} min {int(seconds % 60)} s"


def headline(failure: Failure, ranks: list[int] | None = None) -> str:
    """Names a failure, as in "assertion on rank 1 in Sum.Adds". On a cluster the node follows the rank."""
    ranks = ranks or _own_rank(failure)
    who = with_nodes(f" on {name_ranks(ranks)}" if ranks else "", failure.node)
    return failure.cause + who + (f" in {failure.test}" if failure.test else "")


def _own_rank(failure: Failure) -> list[int]:
    return [] if failure.rank is None else [failure.rank]


def location(failure: Failure) -> str:
    return f"{failure.file}:{failure.line}" if failure.line else str(failure.file)


def finding_lines(failure: Failure, ranks: list[int] | None = None) -> list[str]:
    """Says where a failure happened, as in "SIGSEGV in unpack (cache.cpp:16)", and then names the callers."""
    finding = failure.finding
    if not finding or not (finding.frames or finding.on_gpu):
        return []
    innermost, *callers = finding.frames or ["a kernel"]
    ranks = ranks or _own_rank(failure)
    who = f", {name_ranks(ranks)}" if ranks and finding.on_gpu and failure.cause != "hang" else ""
    return [f"{finding.kind} in {innermost}{who}", *(f"  called from {frame}" for frame in callers)]


def full_message(failure: Failure, ranks: list[int] | None = None) -> str:
    """Returns a failure's message, after what is known of where it happened."""
    return "\n".join([*finding_lines(failure, ranks), failure.message])


def outcome(launch: LaunchResult) -> str:
    """Says in a line what became of a launch."""
    if launch.status == "failed" and launch.failures:
        return headline(*distinct_failures(launch)[0])
    is_flaky_command = launch.status == "passed" and launch.reason and launch.retried
    return f"flaky; {launch.reason}" if is_flaky_command else launch.reason or _case_counts(launch)


def _case_counts(launch: LaunchResult) -> str:
    counts = Counter("flaky" if case.flaky else case.outcome for case in launch.cases)
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))


def brief_outcome(launch: LaunchResult) -> str:
    """Says what became of a launch, without repeating the headline of its failure."""
    if launch.status != "failed":
        return outcome(launch)
    has_tests = [case.name for case in launch.cases] not in ([], [launch.name])
    return f"{launch.cause}; {_case_counts(launch)}" if has_tests else str(launch.cause)


def not_run(launch: LaunchResult) -> Iterator[str]:
    """Names the tests without a result, in a line for each reason."""
    by_reason: dict[str, list[str]] = {}
    for case in launch.cases:
        if case.outcome == "unfinished":
            by_reason.setdefault(case.message or "did not finish", []).append(case.name)
    for reason, names in by_reason.items():
        more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
        yield f"{reason}: {', '.join(names[:MOST_NAMES])}{more}"


def figures(launch: LaunchResult) -> Iterator[str]:
    for case in launch.cases:
        if case.properties:
            yield f"{case.name}: " + ", ".join(f"{name} = {value}" for name, value in case.properties.items())


def tally(records: list[Record]) -> str:
    counts = Counter(launch.status for record in records for launch in record.launches)
    return "launches: " + ", ".join(
        f"{counts[name]} {name}" for name in ("passed", "failed", "skipped", "cancelled") if counts[name]
    )


def context_lines(launch: LaunchResult, failure: Failure) -> list[str]:
    """Says what retries, repeats and earlier runs add to a failure."""
    later = {
        each.attempt
        for each in launch.retried or ()
        if each.test == failure.test and each.seed == failure.seed and (each.attempt or 0) > (failure.attempt or 0)
    }
    lines = [f"with seed {failure.seed}"] if failure.seed else []
    if later:
        lines.append(f"failed again in {plural(len(later), 'retry')}")
    return [*lines, failure.history] if failure.history else lines


def state(record: Record) -> str:
    """Names a session's result. One that was asked to run nothing, or only to build, is "skipped" and not red."""
    if record.verdict == "failed" or failed_launches(record):
        return "failed"
    if record.exit_code:
        return "incomplete"
    return "passed" if record.verdict == "passed" else "skipped"


def is_red(record: Record) -> bool:
    return state(record) in ("failed", "incomplete")


def red_first(records: list[Record]) -> list[Record]:
    return sorted(records, key=lambda record: ("failed", "incomplete", "skipped", "passed").index(state(record)))


def why_red(record: Record) -> str:
    """Says in a line why a session is red."""
    if record.error:
        return record.error.partition("\n")[0]
    unfinished = [launch for launch in record.launches if launch.status == "cancelled" or launch.left_out]
    first = next(iter(failed_launches(record) or unfinished), None)
    return f"{first.name}: {outcome(first)}" if first else f"exit code {record.exit_code}"


def conclusion(records: list[Record]) -> str:
    """Sums up the sessions, as in "8 sessions: 2 failed, 6 passed"."""
    if len(records) == 1:
        return f"{records[0].session} {state(records[0])}"
    counts = Counter(map(state, red_first(records)))
    return f"{len(records)} sessions: " + ", ".join(f"{count} {name}" for name, count in counts.items())
