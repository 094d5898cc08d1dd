"""Speaks to GitHub Actions: workflow commands, outputs and the step summary. Elsewhere it does nothing."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gpumatrix.reports import artifact, step_summary
from gpumatrix.reports.retries import context_lines, flaky_parts
from gpumatrix.reports.verdicts import failed_launches, is_red, red_first, why_red
from gpumatrix.reports.wording import distinct_failures, headline, printable, story
from gpumatrix.results import Failure, LaunchResult, Record

MOST_ANNOTATIONS = 10  # GitHub's limit for one step
LONGEST_ANNOTATION = 4000
LARGEST_SUMMARY = 1_000_000  # GitHub drops one of more than 1 MiB
# Bytes of logs to print. The artifact has them whole.
ALL_TAILS, FAILED_TAIL, OTHER_TAIL = 2 << 20, 32 << 10, 2 << 10


def active() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def run_url() -> str | None:
    parts = [os.environ.get(f"GITHUB_{name}") for name in ("SERVER_URL", "REPOSITORY", "RUN_ID")]
    return "{}/{}/actions/runs/{}".format(*parts) if active() and all(parts) else None


@contextmanager
def guard() -> Iterator[None]:
    """Nothing that is printed inside is read as a workflow command."""
    if not active():
        yield
        return
    token = os.urandom(16).hex()
    _command("stop-commands", token)
    try:
        yield
    finally:
        _command(token)


def inert(text: str) -> str:
    """For text outside guard(). The runner obeys "::" at the start of a line, and "##[" anywhere."""
    return re.sub(r"(?m)^[^\S\n]*:(?=:)|##(?=\[)", r"\g<0> ", text) if active() else text


def publish(records: list[Record], folders: Mapping[str, Path], source: Path) -> None:
    if active():
        add_summary(step_summary.blocks(records, run_url()))
        _fold_logs(records, folders)
        _annotate(records, source)
        for folder in folders.values():
            artifact.make_uploadable(folder)


def set_outputs(**values: str) -> None:
    """Each value is one line."""
    if active() and (path := os.environ.get("GITHUB_OUTPUT")):
        with open(path, "a", encoding="utf-8") as file:
            file.writelines(f"{name}={value}\n" for name, value in values.items())


def add_summary(blocks: Iterable[str]) -> None:
    """As many whole blocks of Markdown as fit. A summary that cannot be written changes no verdict."""
    if not (active() and (path := os.environ.get("GITHUB_STEP_SUMMARY"))):
        return
    try:
        with open(path, "ab") as file:
            for block in blocks:
                data = block.encode()
                if file.tell() + len(data) > LARGEST_SUMMARY:
                    file.write(b"\nThe summary is cut here, at GitHub's limit. The artifact has the rest.\n")
                    break
                file.write(data)
    except OSError as error:
        _command("warning", f"cannot write the step summary: {error}")


def _command(name: str, text: str = "", **properties: object) -> None:
    listed = ",".join(f"{key}={_escape(value, also=':,')}" for key, value in properties.items() if value)
    _say(f"::{name}{listed and ' '}{listed}::{_escape(text)}")


def _escape(value: object, also: str = "") -> str:
    return re.sub(f"[%\n{also}]", lambda found: f"%{ord(found[0]):02X}", printable(str(value)))


def _say(text: str) -> None:
    with suppress(OSError):
        sys.stderr.flush()
        print(text, flush=True)


class _Annotation(NamedTuple):
    position: int  # among the failures of its launch
    text: str
    properties: dict[str, object]


def _annotate(records: list[Record], source: Path) -> None:
    """Each launch's cause comes before any launch's further failures."""
    errors = [error for record in filter(is_red, records) for error in _annotations(record, source)]
    errors.sort(key=lambda error: error.position)
    for error in errors[:MOST_ANNOTATIONS]:
        _command("error", error.text[:LONGEST_ANNOTATION], **error.properties)
    if len(errors) > MOST_ANNOTATIONS:
        _command("notice", f"GitHub shows {MOST_ANNOTATIONS} errors of a step; the summary has more")
    flaky = (
        each for record, launch in flaky_parts(records) for each in _of_failures(record, launch, source, "flaky: ")
    )
    for warning in islice(flaky, MOST_ANNOTATIONS):
        _command("warning", warning.text[:LONGEST_ANNOTATION], **warning.properties)


def _annotations(record: Record, source: Path) -> Iterator[_Annotation]:
    if record.error or not failed_launches(record):
        yield _Annotation(0, record.error or why_red(record), {"title": record.session})
    for launch in failed_launches(record):
        yield from _of_failures(record, launch, source)


def _of_failures(record: Record, launch: LaunchResult, source: Path, mark: str = "") -> Iterator[_Annotation]:
    for position, (failure, ranks) in enumerate(distinct_failures(launch)[:MOST_ANNOTATIONS]):
        title = f"{record.session}/{launch.name}: {mark}{headline(failure, ranks)}"[:250]
        text = "\n".join(filter(None, (story(failure, ranks), *context_lines(launch, failure), failure.remedy)))
        yield _Annotation(position, text, {**_place(failure, source), "title": title})


def _place(failure: Failure, source: Path) -> dict[str, object]:
    """GitHub can only point into the repository."""
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    path = Path(os.path.normpath(source / (failure.file or "")))
    if path.is_relative_to(workspace) and os.path.isfile(path):
        return {"file": path.relative_to(workspace), "line": failure.line}
    return {}


class _LogGroup(NamedTuple):
    title: str
    paths: list[Path]
    size: int  # how much to show of each


def _fold_logs(records: list[Record], folders: Mapping[str, Path]) -> None:
    room = ALL_TAILS
    for title, paths, size in sorted(_log_groups(records, folders), key=lambda group: -group.size):
        if room <= 0:
            _say("The remaining logs are only in the artifact.")
            break
        text = "\n".join(filter(None, (_tail(path, min(size, room // len(paths))) for path in paths)))
        room -= max(len(text), OTHER_TAIL)
        if text:
            _command("group", title)
            with guard():
                _say(text)
            _command("endgroup")


def _log_groups(records: list[Record], folders: Mapping[str, Path]) -> Iterator[_LogGroup]:
    for record in red_first(records):
        folder = folders[record.session]
        for path in sorted(folder.glob("*.log")):
            yield _LogGroup(f"{record.session}: {path.name}", [path], FAILED_TAIL if record.error else OTHER_TAIL)
        for launch in record.launches:
            size = OTHER_TAIL if launch.status in ("passed", "skipped") and not launch.retried else FAILED_TAIL
            logs = [folder / name for name in launch.logs]
            yield _LogGroup(f"{record.session}/{launch.name}: {launch.status}", logs, size)


def _tail(path: Path, size: int) -> str:
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, path.stat().st_size - size))
            text = file.read(size).decode(errors="backslashreplace").replace("\r\n", "\n").rstrip()
    except OSError:
        return ""
    return text and printable(f"--- {path.name}{f', without its first {start} bytes' if start else ''}\n{text}")
