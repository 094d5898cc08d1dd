"""Speaks to GitHub Actions: workflow commands, outputs, the step summary and the artifact. Elsewhere it is idle."""

import errno
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from gpumatrix.reports.failures import distinct_failures, failed_launches, flaky_launches
from gpumatrix.reports.github import step_summary
from gpumatrix.reports.wording import context_lines, full_message, headline, is_red, printable, red_first, why_red
from gpumatrix.results import Failure, LaunchResult, Record

MOST_ANNOTATIONS = 10  # GitHub's limit for one step
LONGEST_ANNOTATION = 4000
LARGEST_SUMMARY = 1_000_000  # GitHub drops one of more than 1 MiB
# Bytes of logs to print. The artifact has them whole.
ALL_TAILS, FAILED_TAIL, OTHER_TAIL = 2 << 20, 32 << 10, 2 << 10
# What Windows cannot have in a name, and bytes that are no UTF-8.
_REFUSED = re.compile(r'[":<>|*?\r\n\udc80-\udcff]')
_LONGEST_NAME = 255


def active() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def run_url() -> str | None:
    parts = [os.environ.get(f"GITHUB_{name}") for name in ("SERVER_URL", "REPOSITORY", "RUN_ID")]
    return "{}/{}/actions/runs/{}".format(*parts) if active() and all(parts) else None


@contextmanager
def guard() -> Iterator[None]:
    """Keeps whatever is printed inside from being read as a workflow command."""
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
    """Breaks up the workflow commands in text that is printed outside `guard`.

    GitHub obeys "::" at the start of a line, and "##[" anywhere.
    """
    return re.sub(r"(?m)^[^\S\n]*:(?=:)|##(?=\[)", r"\g<0> ", text) if active() else text


def publish(records: list[Record], folders: Mapping[str, Path], source: Path) -> None:
    if active():
        add_summary(step_summary.blocks(records, run_url()))
        _fold_logs(records, folders)
        _annotate(records, source)
        for folder in folders.values():
            _make_uploadable(folder)


def set_outputs(**values: str) -> None:
    """Sets the step's outputs, each of which must be one line."""
    if active() and (path := os.environ.get("GITHUB_OUTPUT")):
        with open(path, "a", encoding="utf-8") as file:
            file.writelines(f"{name}={value}\n" for name, value in values.items())


def add_summary(blocks: Iterable[str]) -> None:
    """Adds as many whole blocks of Markdown as fit. A summary that cannot be written changes no verdict."""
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
    _print(f"::{name}{listed and ' '}{listed}::{_escape(text)}")


def _escape(value: object, also: str = "") -> str:
    return re.sub(f"[%\n{also}]", lambda found: f"%{ord(found[0]):02X}", printable(str(value)))


def _print(text: str) -> None:
    with suppress(OSError):
        sys.stderr.flush()
        print(text, flush=True)


class _Annotation(NamedTuple):
    position: int  # among the failures of its launch
    text: str
    properties: dict[str, object]


def _annotate(records: list[Record], source: Path) -> None:
    """Annotates the failures. Each launch's cause comes before any launch's further failures."""
    errors = [error for record in filter(is_red, records) for error in _annotations(record, source)]
    errors.sort(key=lambda error: error.position)
    for error in errors[:MOST_ANNOTATIONS]:
        _command("error", error.text[:LONGEST_ANNOTATION], **error.properties)
    if len(errors) > MOST_ANNOTATIONS:
        _command("notice", f"GitHub shows {MOST_ANNOTATIONS} errors of a step; the summary has more")
    flaky = (_failure_annotations(record, launch, source, "flaky: ") for record, launch in flaky_launches(records))
    for warning in islice(chain.from_iterable(flaky), MOST_ANNOTATIONS):
        _command("warning", warning.text[:LONGEST_ANNOTATION], **warning.properties)


def _annotations(record: Record, source: Path) -> Iterator[_Annotation]:
    if record.error or not failed_launches(record):
        yield _Annotation(0, record.error or why_red(record), {"title": record.session})
    for launch in failed_launches(record):
        yield from _failure_annotations(record, launch, source)


def _failure_annotations(record: Record, launch: LaunchResult, source: Path, mark: str = "") -> Iterator[_Annotation]:
    for position, (failure, ranks) in enumerate(distinct_failures(launch)[:MOST_ANNOTATIONS]):
        title = f"{record.session}/{launch.name}: {mark}{headline(failure, ranks)}"[:250]
        text = "\n".join(filter(None, (full_message(failure, ranks), *context_lines(launch, failure), failure.remedy)))
        yield _Annotation(position, text, {**_source_position(failure, source), "title": title})


def _source_position(failure: Failure, source: Path) -> dict[str, object]:
    """Returns a failure's file and line if they are in the repository, as GitHub can point nowhere else."""
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    path = Path(os.path.normpath(source / (failure.file or "")))
    if path.is_relative_to(workspace) and os.path.isfile(path):
        return {"file": path.relative_to(workspace), "line": failure.line}
    return {}


class _LogGroup(NamedTuple):
    title: str
    paths: list[Path]
    size: int  # how many bytes to show of each log


def _fold_logs(records: list[Record], folders: Mapping[str, Path]) -> None:
    room = ALL_TAILS
    for title, paths, size in sorted(_log_groups(records, folders), key=lambda group: -group.size):
        if room <= 0:
            _print("The remaining logs are only in the artifact.")
            break
        text = "\n".join(filter(None, (_tail(path, min(size, room // len(paths))) for path in paths)))
        room -= max(len(text), OTHER_TAIL)
        if text:
            _command("group", title)
            with guard():
                _print(text)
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


def _make_uploadable(path: Path) -> None:
    """Renames files and makes them readable, at any depth, without losing one.

    actions/upload-artifact gives up at the first file that it cannot take.
    """
    with suppress(OSError):  # one file that cannot be mended must not keep the others from it
        if path.is_symlink():
            if _cannot_be_followed(path):
                _replace_with_note(path)
        elif path.is_dir():
            _allow(path, stat.S_IRWXU)
            for child in list(path.iterdir()):
                _make_uploadable(child)
        else:
            _allow(path, stat.S_IRUSR)
    with suppress(OSError):
        if _REFUSED.search(path.name):
            path.rename(_free_name(path))


def _allow(path: Path, bits: int) -> None:
    mode = path.stat().st_mode
    if mode & bits != bits:
        path.chmod(mode | bits)


def _cannot_be_followed(link: Path) -> bool:
    """Tells a link that would stop the upload. What lies behind it is not ours to rename."""
    try:
        link.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return any(_REFUSED.search(name) for _, folders, files in os.walk(link) for name in (*folders, *files))


def _replace_with_note(link: Path) -> None:
    target = os.readlink(os.fsencode(link))
    link.unlink()
    link.write_bytes(b"a link to " + target + b"\n")


def _free_name(path: Path) -> Path:
    escaped = _REFUSED.sub(lambda found: quote(os.fsencode(found[0])), path.name)
    ending = escaped.encode()[-(_LONGEST_NAME - 8) :].decode(errors="ignore")
    free, number = path.with_name(ending), 1
    while os.path.lexists(free):
        number += 1
        free = path.with_name(f"{number}-{ending}")
    return free
