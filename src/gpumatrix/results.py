"""What a run found: the content of run.json, from which every report is made."""

import json
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from gpumatrix.errors import ExitCode, UsageError

FORMAT = 1

Cause = Literal["assertion", "crash", "exit", "hang", "nothing-ran", "transport"]
Status = Literal["passed", "failed", "skipped", "cancelled"]
Outcome = Literal["passed", "failed", "skipped", "xfailed", "unfinished"]


@dataclass
class Failure:
    cause: Cause
    message: str
    rank: int | None = None
    test: str | None = None
    file: str | None = None  # relative to the source where it lies in it
    line: int | None = None
    details: str = ""  # a traceback
    log: str | None = None  # relative to the session's folder
    log_tail: str = ""
    remedy: str | None = None


@dataclass
class Case:
    """One test, merged over the ranks."""

    name: str
    outcome: Outcome
    seconds: float = 0
    ranks: dict[str, list[int]] = field(default_factory=dict)  # the ranks, by their outcome
    message: str = ""
    properties: dict[str, str] = field(default_factory=dict)  # figures that the test recorded


@dataclass
class StackGroup:
    """Ranks that were in the same place."""

    ranks: list[int]
    summary: str
    frames: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # the whole stacks, relative to the session's folder


@dataclass
class LaunchResult:
    name: str
    ranks: int
    status: Status
    seconds: float = 0
    cause: Cause | None = None
    rank: int | None = None
    test: str | None = None
    reason: str | None = None  # why it was skipped or cancelled
    left_out: bool = False  # skipped because this host cannot hold it
    kind: str = "command"
    started: float | None = None  # Unix time
    gpus: list[str] = field(default_factory=list)  # UUIDs, or slot-N
    failures: list[Failure] = field(default_factory=list)  # the first is the cause
    stacks: list[StackGroup] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rerun: str = ""
    command: str = ""
    env: dict[str, str] = field(default_factory=dict)
    logs: list[str] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)


@dataclass
class Source:
    """The code that ran."""

    project: str = ""
    kind: Literal["manifest", "bundled", "checkout"] = "manifest"  # checkout: chosen with --source
    commit: str | None = None
    subfolder: str = ""  # of the repository
    diff: str = ""  # uncommitted changes, as `git apply` takes them
    omitted: list[str] = field(default_factory=list)  # changed files that the diff leaves out


@dataclass
class Settings:
    """The options that change what ranks do."""

    seed: int = 0
    env: dict[str, str] = field(default_factory=dict)  # from --env
    passed_env: dict[str, str] = field(default_factory=dict)  # from the caller, by pass-env
    filter: str | None = None
    timeout_scale: float = 1
    image: str | None = None  # from --image
    models: str | None = None
    waivers: list[dict[str, str | None]] = field(default_factory=list)


@dataclass
class Record:
    """One session."""

    session: str
    verdict: Literal["passed", "failed", "incomplete"]
    format: int = FORMAT
    exit_code: int = 0
    runtime: str = "host"
    device: str = "cpu"
    suite: str = ""
    sm: str | None = None
    transport: str | None = None
    family: str | None = None
    started: float = 0
    seconds: float = 0
    version: str = ""
    error: str | None = None  # what kept the launches from running
    notes: list[str] = field(default_factory=list)
    source: Source = field(default_factory=Source)
    settings: Settings = field(default_factory=Settings)
    machine: dict[str, str] = field(default_factory=dict)  # GPUs, driver, image, tools and limits
    packages: dict[str, str] = field(default_factory=dict)
    launches: list[LaunchResult] = field(default_factory=list)


def overall_exit_code(records: list[Record]) -> int:
    codes = {record.exit_code for record in records}
    signals = sorted(code for code in codes if code > 128)
    order = [*signals, ExitCode.USAGE, ExitCode.BUILD, ExitCode.FAILED, ExitCode.ENVIRONMENT]
    return int(next((code for code in order if code in codes), max(codes, default=0)))


def dump_record(record: Record) -> str:
    def known(value: object) -> dict[str, Any]:
        return {name: each for name, each in vars(value).items() if each is not None}

    return json.dumps({"format": record.format, **known(record)}, default=known) + "\n"


def load_record(text: str | bytes, origin: str) -> Record:
    """Reads a run.json that may come from anywhere: every value is checked against its type."""
    try:
        data = json.loads(text)
        version = data["format"]
        if isinstance(version, int) and version > FORMAT:
            raise UsageError(f"{origin} has format {version}, and this gpumatrix reads {FORMAT}; upgrade gpumatrix")
        record: Record = _typed(Record, data, "run.json")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{origin} is cut off or is no run.json ({error}); fetch it again") from None
    return record


_hints = cache(get_type_hints)


def _typed(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType or type(None) in arguments:
        return None if value is None else _typed(arguments[0], value, where)
    if origin is Literal and value in arguments:
        return value
    if origin is list and isinstance(value, list):
        return [_typed(arguments[0], each, where) for each in value]
    if origin is dict and isinstance(value, dict):
        return {name: _typed(arguments[1], each, where) for name, each in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        names = [each.name for each in fields(kind) if each.name in value]
        return kind(**{name: _typed(_hints(kind)[name], value[name], name) for name in names})
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise TypeError(f"{where} holds {value!r:.40}")
