"""The phrases that all reports share."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from gpumatrix.results import Failure, LaunchResult, Record
from gpumatrix.verdict.blame.names import name_nodes, name_ranks, with_nodes

MOST_NAMES = 3
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Makes visible the characters that XML forbids or a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else f"{int(seconds // 60)} min {int(seconds % 60)} s"


def headline(failure: Failure, ranks: list[int] | None = None) -> str:
    """Such as "assertion on rank 1 in Sum.Adds". On a cluster the node follows the rank."""
    ranks = ranks or ([] if failure.rank is None else [failure.rank])
    who = with_nodes(f" on {name_ranks(ranks)}" if ranks else "", failure.node)
    return failure.cause + who + (f" in {failure.test}" if failure.test else "")


def distinct_failures(launch: LaunchResult) -> list[tuple[Failure, list[int]]]:
    """A test that failed at one place on several ranks is one failure, with those ranks."""
    grouped: dict[object, tuple[Failure, list[int]]] = {}
    nodes: dict[object, list[str]] = defaultdict(list)
    for failure in launch.failures:
        first, ranks = grouped.setdefault(failure.likeness, (replace(failure), []))
        if failure.rank is not None:
            ranks.append(failure.rank)
        if failure.node:
            seen = nodes[failure.likeness]
            seen.append(failure.node)
            first.node = name_nodes(range(len(seen)), seen)
    return list(grouped.values())


def leading_failures(launch: LaunchResult, most: int) -> tuple[list[tuple[Failure, list[int]]], int]:
    """The first few assertions and the first few other failures, in their order; and how many more there are."""
    failures = distinct_failures(launch)
    counts: Counter[bool] = Counter()
    shown = []
    for failure, ranks in failures:
        counts[failure.cause == "assertion"] += 1
        if counts[failure.cause == "assertion"] <= most:
            shown.append((failure, ranks))
    return shown, len(failures) - len(shown) + (launch.more_failures or 0)


def finding_lines(failure: Failure, ranks: list[int] | None = None) -> list[str]:
    """Such as "SIGSEGV in unpack (cache.cpp:16)", and then its callers."""
    finding = failure.finding
    if not finding or not (finding.frames or finding.on_gpu):
        return []
    innermost, *callers = finding.frames or ["a kernel"]
    ranks = ranks or ([] if failure.rank is None else [failure.rank])
    who = f", {name_ranks(ranks)}" if ranks and finding.on_gpu and failure.cause != "hang" else ""
    return [f"{finding.kind} in {innermost}{who}", *(f"  called from {frame}" for frame in callers)]


def story(failure: Failure, ranks: list[int] | None = None) -> str:
    """Its message, led by what is known of its place."""
    return "\n".join([*finding_lines(failure, ranks), failure.message])


def outcome(launch: LaunchResult) -> str:
    """What became of a launch, in a line."""
    if launch.status == "failed" and launch.failures:
        return headline(*distinct_failures(launch)[0])
    is_flaky_command = launch.status == "passed" and launch.reason and launch.retried
    return f"flaky; {launch.reason}" if is_flaky_command else launch.reason or case_counts(launch)


def case_counts(launch: LaunchResult) -> str:
    counts = Counter("flaky" if case.flaky else case.outcome for case in launch.cases)
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))


def brief_outcome(launch: LaunchResult) -> str:
    """For where the headline of a failure stands nearby."""
    if launch.status != "failed":
        return outcome(launch)
    has_tests = [case.name for case in launch.cases] not in ([], [launch.name])
    return f"{launch.cause}; {case_counts(launch)}" if has_tests else str(launch.cause)


def not_run(launch: LaunchResult) -> Iterator[str]:
    """The tests without a result, by their reason."""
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
