"""The phrases that all reports share."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from gpumatrix.results import Failure, LaunchResult, Record
from gpumatrix.verdict.stacks import name_ranks

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Makes visible the characters that XML forbids or a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else f"{int(seconds // 60)} min {int(seconds % 60)} s"


def headline(failure: Failure, ranks: list[int] | None = None) -> str:
    """Such as "assertion on rank 1 in Sum.Adds"."""
    ranks = ranks or ([] if failure.rank is None else [failure.rank])
    who = f" on {name_ranks(ranks)}" if ranks else ""
    return failure.cause + who + (f" in {failure.test}" if failure.test else "")


def distinct_failures(launch: LaunchResult) -> list[tuple[Failure, list[int]]]:
    """A test that failed at one place on several ranks is one failure, with those ranks."""
    grouped: dict[object, tuple[Failure, list[int]]] = {}
    for failure in launch.failures:
        place = (failure.file, failure.line) if failure.file else failure.message
        _, ranks = grouped.setdefault((failure.cause, failure.test, place), (replace(failure), []))
        if failure.rank is not None:
            ranks.append(failure.rank)
    return list(grouped.values())


def outcome(launch: LaunchResult) -> str:
    """What became of a launch, in a line."""
    if launch.status == "failed" and launch.failures:
        return headline(*distinct_failures(launch)[0])
    counts = Counter(case.outcome for case in launch.cases)
    return launch.reason or ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))


def figures(launch: LaunchResult) -> Iterator[str]:
    for case in launch.cases:
        if case.properties:
            yield f"{case.name}: " + ", ".join(f"{name} = {value}" for name, value in case.properties.items())


def tally(records: list[Record]) -> str:
    counts = Counter(launch.status for record in records for launch in record.launches)
    return "launches: " + ", ".join(
        f"{counts[name]} {name}" for name in ("passed", "failed", "skipped", "cancelled") if counts[name]
    )
