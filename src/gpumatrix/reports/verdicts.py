"""How sessions stand, for the reports that show many of them."""

from collections import Counter

from gpumatrix.reports.wording import outcome
from gpumatrix.results import LaunchResult, Record


def failed_launches(record: Record) -> list[LaunchResult]:
    return [launch for launch in record.launches if launch.status == "failed"]


def state(record: Record) -> str:
    """A session that was asked to run nothing, or only to build, is "skipped" and does no harm."""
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
    """In a line."""
    if record.error:
        return record.error.partition("\n")[0]
    unfinished = [launch for launch in record.launches if launch.status == "cancelled" or launch.left_out]
    first = next(iter(failed_launches(record) or unfinished), None)
    return f"{first.name}: {outcome(first)}" if first else f"exit code {record.exit_code}"


def conclusion(records: list[Record]) -> str:
    """Such as "8 sessions: 2 failed, 6 passed"."""
    if len(records) == 1:
        return f"{records[0].session} {state(records[0])}"
    counts = Counter(map(state, red_first(records)))
    return f"{len(records)} sessions: " + ", ".join(f"{count} {name}" for name, count in counts.items())
