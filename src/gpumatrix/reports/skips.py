"""Groups the skipped tests by their reason. Those that passed last time come first, since they may hide a fault."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from gpumatrix.errors import plural
from gpumatrix.results import Case, Record

MOST_REASONS = 8  # under each heading
MOST_NAMES, MOST_NEW_NAMES = 3, 10  # for each reason
_LONGEST_REASON, _LONGEST_NAME = 200, 100

_Skip = tuple[str, Case]  # with its SESSION/LAUNCH


def skip_sections(records: list[Record]) -> Iterator[tuple[str, list[str]]]:
    """Yields a heading with its lines for the new skips, and one for the others."""
    skips = [
        (f"{record.session}/{launch.name}", case)
        for record in records
        for launch in record.launches
        for case in launch.cases
        if case.outcome == "skipped"
    ]
    if new := [skip for skip in skips if skip[1].passed_last_time]:
        count = sum(case.passed_last_time or 0 for _, case in new)
        yield f"Skipped {plural(count, 'test')} that passed last time", list(_lines(new, MOST_NEW_NAMES))
    if others := [skip for skip in skips if not skip[1].passed_last_time]:
        yield f"Skipped {plural(len(others), 'other test' if new else 'test')}", list(_lines(others, MOST_NAMES))


def _lines(skips: list[_Skip], most_names: int) -> Iterator[str]:
    by_reason: dict[str, list[_Skip]] = defaultdict(list)
    for label, case in skips:
        by_reason[" ".join(case.message.split())[:_LONGEST_REASON] or "no reason given"].append((label, case))
    groups = sorted(by_reason.items(), key=lambda group: -len(group[1]))
    for reason, group in groups[:MOST_REASONS]:
        yield reason
        by_launch = groupby(group[:most_names], key=lambda skip: skip[0])
        names = "; ".join(f"{label}: {', '.join(_name(case) for _, case in cases)}" for label, cases in by_launch)
        yield f"  {names}" + (f" and {len(group) - most_names} more" if len(group) > most_names else "")
    if rest := groups[MOST_REASONS:]:
        count = sum(len(group) for _, group in rest)
        yield f"and {count} more for {plural(len(rest), 'other reason')}, in junit.xml"


def _name(case: Case) -> str:
    name = " ".join(case.name.split())[:_LONGEST_NAME]
    return f"{name} ({case.passed_last_time} tests)" if (case.passed_last_time or 0) > 1 else name
