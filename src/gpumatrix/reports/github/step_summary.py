"""A job's summary in Markdown. What comes from a record stands in a code span or a code block, and so stays text."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from gpumatrix.reports.failures import failed_launches, flaky_launches, leading_failures, stacks_under
from gpumatrix.reports.skips import skip_sections
from gpumatrix.reports.wording import (
    MOST_FAILURES,
    MOST_FIGURES,
    conclusion,
    context_lines,
    duration,
    figures,
    full_message,
    headline,
    is_red,
    location,
    not_run,
    outcome,
    printable,
    red_first,
    state,
    why_red,
)
from gpumatrix.results import LaunchResult, Record

MARKS = {"passed": "✅", "failed": "❌", "skipped": "⏭️", "cancelled": "⚠️", "incomplete": "⚠️"}


def blocks(records: list[Record], url: str | None) -> Iterator[str]:
    """Yields the failures, the flaky tests, the skips, and then every launch. The text may be cut after any block."""
    ordered = red_first(records)
    for record in filter(is_red, ordered):
        yield from _failures(record, url)
    for record, flaky in flaky_launches(ordered):
        yield f"## ⚠️ {_span(record.session)} is flaky\n\n"
        yield from _failed_launch(replace(flaky, cases=[]))
    for heading, lines in skip_sections(ordered):
        yield f"## {MARKS['skipped']} {heading}\n\n" + _block("\n".join(lines), width=2000)
    yield f"## {conclusion(records) if len(records) > 1 else 'Launches'}\n\n"
    yield "| session | launch | ranks | GPUs | time | result |\n| --- | --- | --: | --: | --: | --- |\n"
    yield from (_row(record, launch) for record in ordered for launch in record.launches)
    yield "\n"
    for record in ordered:
        if notes := list(_notes(record)):
            yield f"Notes and figures of {_span(record.session)}:\n\n" + _block("\n".join(notes), lines=200)


def _failures(record: Record, url: str | None) -> Iterator[str]:
    yield f"## {MARKS[state(record)]} {_span(record.session)} {state(record)}\n\n"
    if url and record.started:
        yield _block(shlex.join(["gpumatrix", "repro", url, "--session", record.session]), language="sh")
    if record.error or not failed_launches(record):
        yield _block(record.error or why_red(record), lines=60)
    for launch in failed_launches(record):
        yield from _failed_launch(launch)


def _failed_launch(launch: LaunchResult) -> Iterator[str]:
    failures, more = leading_failures(launch, MOST_FAILURES)
    stacks = stacks_under(launch, [failure for failure, _ in failures])
    for (failure, ranks), groups in zip(failures, stacks, strict=True):
        remedy = failure.remedy and f"remedy: {failure.remedy}"
        text = "\n".join(filter(None, (full_message(failure, ranks), *context_lines(launch, failure), remedy)))
        where = f" at {_span(location(failure))}" if failure.file else ""
        yield f"{_span(launch.name)}: {_span(headline(failure, ranks))}{where}\n\n{_block(text)}"
        if groups:
            yield _block("\n".join(group.summary for group in groups))
        if failure is failures[0][0] and (tail := failure.log_tail):
            yield f"<details><summary>The end of its log</summary>\n\n{_block(tail, lines=60)}</details>\n\n"
    if more:
        yield f"{more} more failures of {_span(launch.name)} are in report.html.\n\n"
    if left := list(not_run(launch)):
        yield _block("\n".join(left))


def _row(record: Record, launch: LaunchResult) -> str:
    time = duration(launch.seconds) if launch.started else ""
    result = f"{MARKS[launch.status]} {_span(outcome(launch) or launch.status)}"
    gpus = launch.started and (len(launch.gpus) if record.device == "gpu" else "CPU")
    cells = (_span(record.session), _span(launch.name), launch.ranks or "", gpus or "", time, result)
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |\n"


def _notes(record: Record) -> Iterator[str]:
    yield from record.notes
    for launch in record.launches:
        yield from (f"{launch.name}: {line}" for line in (*launch.notes, *list(figures(launch))[:MOST_FIGURES]))


def _span(text: str) -> str:
    text = " ".join(printable(text[:300]).split()).replace("\\|", "\\ |") or "-"  # "\\|" would end a table's cell
    ticks = _ticks(text, least=1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _block(text: str, language: str = "text", lines: int = 20, width: int = 500) -> str:
    shown = "\n".join(line[:width] for line in text.split("\n")[:lines])
    shown = printable(shown) + ("\n[shortened]" if shown != text else "")
    ticks = _ticks(shown, least=3)
    return f"{ticks}{language}\n{shown}\n{ticks}\n\n"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
