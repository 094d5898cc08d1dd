"""Chooses what to repeat, and checks every value of a record that will be used."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from gpumatrix import globs
from gpumatrix.errors import ExitCode, UsageError, suggest
from gpumatrix.placeholders import used
from gpumatrix.provenance import LARGEST_DIFF
from gpumatrix.results import LaunchResult, Record
from gpumatrix.schema import SECONDS, VARIABLE, Invalid, count, shown
from gpumatrix.tables import WAIVERS, Waiver

_NAME = r"(?!.*\.\.)\w[\w.+ -]{0,399}"
_IMAGE = r"\w[\w.:/@-]{0,399}"
_COMMIT = r"[0-9a-f]{40}|[0-9a-f]{64}"


@dataclass(frozen=True)
class Target:
    """A recorded session, and those of its launches that are to run again."""

    record: Record
    launches: tuple[LaunchResult, ...]
    waivers: tuple[Waiver, ...]

    @property
    def step_failed(self) -> bool:
        """The image, the build or a prepare step."""
        return self.record.exit_code == ExitCode.BUILD

    @property
    def build_only(self) -> bool:
        """A prepare step is repeated through the launches that need it; a build needs no launch, and so no GPU."""
        return self.step_failed and not (self.record.error or "").startswith("prepare step")


def choose_targets(records: Sequence[Record], sessions: Sequence[str], only: Sequence[str]) -> list[Target]:
    """`sessions` and `only` are globs. Of several failed records of one session, the newest is taken."""
    _check_patterns("--session", sessions, [each.session for each in records])
    records = [each for each in records if _any_matches(sessions or ["*"], each.session)]
    _check_patterns("--only", only, [launch.name for each in records for launch in each.launches])
    targets: dict[str, Target] = {}
    for record in sorted(records, key=lambda each: each.started):
        if launches := tuple(each for each in record.launches if _is_wanted(record, each, only)):
            try:
                _check(record)
                targets[record.session] = Target(record, launches, _waivers(record))
            except Invalid as error:
                raise UsageError(f"the record is damaged: {error}; fetch it again") from None
    if not targets:
        errors = "".join(f" ({each.session} ended with: {each.error:.200})" for each in records[:1] if each.error)
        raise UsageError(f"no launch or build of this record failed{errors}; --only names a launch to run all the same")
    return [targets[name] for name in sorted(targets)]


def _check_patterns(option: str, patterns: Sequence[str], names: list[str]) -> None:
    for pattern in patterns:
        if not any(globs.matches(pattern, name) for name in names):
            raise UsageError(f"{option} {pattern!r} matches nothing in the record; {suggest(pattern, names)}")


def _any_matches(patterns: Sequence[str], name: str) -> bool:
    return any(globs.matches(pattern, name) for pattern in patterns)


def _is_wanted(record: Record, launch: LaunchResult, only: Sequence[str]) -> bool:
    if only:
        return _any_matches(only, launch.name)
    if record.exit_code == ExitCode.BUILD:
        # After --build-only every launch is skipped.
        return launch.status in ("failed", "cancelled") or all(each.status == "skipped" for each in record.launches)
    return launch.status == "failed"


def _check(record: Record) -> None:
    source, settings = record.source, record.settings
    shapes = [("session", record.session, _NAME), ("commit", source.commit, _COMMIT), ("image", settings.image, _IMAGE)]
    for what, value, pattern in [*shapes, *(("launch", each.name, _NAME) for each in record.launches)]:
        if value is not None and not re.fullmatch(pattern, value):
            raise Invalid("", f"{shown(value)} is no valid {what}")
    folder = PurePosixPath(source.subfolder)
    if folder.is_absolute() or {"..", ".git"} & set(folder.parts):
        raise Invalid("subfolder", f"{shown(source.subfolder)} lies outside the repository's files")
    if len(source.diff) > LARGEST_DIFF:
        raise Invalid("diff", f"it is larger than {LARGEST_DIFF >> 20} MiB")
    if used(settings.filter):
        raise Invalid("filter", f"{shown(settings.filter)} holds a placeholder")
    count(0, 99999).read(settings.seed, "seed")
    SECONDS.read(settings.timeout_scale, "timeout_scale")
    variables = [*settings.env.items(), *settings.passed_env.items()]
    for name, _ in variables:
        VARIABLE.read(name, "variables")
    # git takes a file for text if its start has no NUL, so a diff may hold one.
    texts = [source.subfolder, source.diff.replace("\0", ""), settings.filter or "", settings.models or ""]
    for text in [*texts, *map("=".join, variables)]:
        _check_text(text)


def _check_text(text: str) -> None:
    try:
        if b"\0" not in os.fsencode(text):
            return
    except UnicodeError:
        pass
    raise Invalid("", f"{shown(text)} is no text that a program can be given")


def _waivers(record: Record) -> tuple[Waiver, ...]:
    tables = [{key: value for key, value in each.items() if value is not None} for each in record.settings.waivers]
    return tuple(WAIVERS.read(tables, "waivers"))
