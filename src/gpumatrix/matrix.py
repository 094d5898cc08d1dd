"""Expands a manifest's axes into sessions, and selects among them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from gpumatrix import globs
from gpumatrix.errors import UsageError, suggest
from gpumatrix.placeholders import fill_some
from gpumatrix.schema import toml_name
from gpumatrix.tables import AXES, LaunchTable, Manifest, Suite, Transport, Waiver


@dataclass(frozen=True)
class Launch:
    """One start of one program, with its defaults, its transport and the axes filled in."""

    name: str
    kind: str
    program: str
    filter: str | None
    args: tuple[str, ...]
    env: dict[str, str]
    cwd: str
    mpirun_args: tuple[str, ...]
    ranks: int
    start: str
    workers: int | None
    gpus: int
    gpu_memory: int
    host_memory: int
    timeout: float
    must_pass: tuple[str, ...]
    evidence: str | None
    forbid: str | None
    expect: str | None
    junit: tuple[str, ...]
    needs: tuple[str, ...]
    requires: tuple[str, ...]
    tags: tuple[str, ...]
    waivers: tuple[Waiver, ...]

    @property
    def processes(self) -> int:
        return max(self.ranks, self.workers or 0)

    def waiver(self, action: str) -> Waiver | None:
        """The waiver that covers the whole launch."""
        return next((each for each in self.waivers if each.action == action and each.test is None), None)

    def expects_to_fail(self, test: str | None) -> Waiver | None:
        named = (each for each in self.waivers if each.action == "xfail")
        return next((each for each in named if test and each.test and globs.matches_case(each.test, test)), None)

    @property
    def skipped_tests(self) -> dict[str, str]:
        """The reasons, by glob, of the waivers that may skip some of its tests."""
        return {
            each.test: each.reason
            for each in self.waivers
            if each.test and each.action == "skip"
            if self.kind == "pytest" or (self.kind == "gtest" and globs.may_select(self.filter or "*", each.test))
        }

    def as_json(self) -> dict[str, Any]:
        keys = {toml_name(each.name): getattr(self, each.name) for each in fields(self)}
        del keys["kind"], keys["program"]
        skip = self.waiver("skip")
        return {
            "name": self.name,
            self.kind: self.program,
            **keys,
            "evidence": self.evidence or False,
            "waivers": [vars(each) for each in self.waivers],
            **({"skip": skip.reason} if skip else {}),
        }


@dataclass(frozen=True)
class Session:
    name: str
    suite: str
    sm: str | None
    transport: str | None
    family: str | None
    table: Suite
    unavailable: str | None = None
    launches: tuple[Launch, ...] = ()

    @property
    def axes(self) -> dict[str, str]:
        return {axis: value for axis in AXES if (value := getattr(self, axis))}

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.suite, self.sm and f"sm{self.sm}", self.transport, self.family)))

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.parts, *(tag for launch in self.launches for tag in launch.tags))))

    @property
    def gpus(self) -> int:
        return max((launch.gpus for launch in self.launches if not launch.waiver("skip")), default=0)


@dataclass(frozen=True)
class Selection:
    """Values of one option are alternatives; the options, and several tags, intersect."""

    patterns: Sequence[str] = ()
    sm: Sequence[str] = ()
    transport: Sequence[str] = ()
    family: Sequence[str] = ()
    tags: Sequence[str] = ()
    only: Sequence[str] = ()
    filter: str | None = None


def expand(manifest: Manifest) -> list[Session]:
    """Every session, also those of unavailable suites."""
    sessions: dict[str, Session] = {}
    for suite_name, suite in manifest.suites.items():
        for sm, transport, family in product(*(getattr(suite, axis) or (None,) for axis in AXES)):
            name = "-".join(filter(None, (suite_name, sm, transport, family)))
            if name in sessions:
                raise UsageError(
                    f"{manifest.origin}: suites.{suite_name}: session {name!r} is also made by "
                    f"suites.{sessions[name].suite}; rename one suite"
                )
            unavailable = suite.unavailable or (transport and manifest.transports[transport].unavailable)
            session = Session(name, suite_name, sm, transport, family, suite, unavailable)
            sessions[name] = replace(session, launches=_launches(manifest, session))
    return list(sessions.values())


def _launches(manifest: Manifest, session: Session) -> tuple[Launch, ...]:
    if session.unavailable:
        return ()
    where = f"{manifest.origin}: suites.{session.suite}.launches"
    launches: dict[str, Launch] = {}
    for table in session.table.launches:
        if all(not (values := getattr(table.when, axis)) or getattr(session, axis) in values for axis in AXES):
            for launch in _instances(manifest, session, table):
                if launches.setdefault(launch.name, launch) is not launch:
                    raise UsageError(f"{where}: two launches are named {launch.name!r}; give each its own name")
    if not launches:
        raise UsageError(f"{where}: 'when' leaves {session.name!r} without a launch; add one, or shorten the axes")
    return tuple(launches.values())


def _instances(manifest: Manifest, session: Session, table: LaunchTable) -> Iterator[Launch]:
    suite = session.table
    transport = manifest.transports[session.transport] if session.transport else Transport()
    kind = "gtest" if table.gtest else "pytest" if table.pytest else "command"
    for ranks in table.ranks or (1,):
        name = f"{table.name}-{ranks}" if len(table.ranks) > 1 else table.name
        values = {**session.axes, "ranks": str(ranks)}
        env = {**manifest.project.env, **transport.env, **suite.env, **table.env}
        yield Launch(
            name=name,
            kind=kind,
            program=getattr(table, kind) if table.command else fill_some(getattr(table, kind), values),
            filter=table.filter and fill_some(table.filter, values),
            args=tuple(fill_some(each, values) for each in table.args),
            env={variable: fill_some(value, values) for variable, value in env.items()},
            cwd=fill_some(table.cwd or ("{build}" if table.gtest else "{source}"), values),
            mpirun_args=table.mpirun_args,
            ranks=ranks,
            start=table.start or ("mpirun" if table.ranks else "direct"),
            workers=table.workers,
            gpus=ranks if table.gpus == "{ranks}" else table.gpus,
            gpu_memory=table.gpu_memory,
            host_memory=table.host_memory,
            timeout=table.timeout,
            must_pass=tuple(fill_some(each, values) for each in table.must_pass),
            evidence=transport.evidence if table.evidence is None else table.evidence or None,
            forbid=None if table.evidence is False else transport.forbid,
            expect=table.expect,
            junit=table.junit,
            needs=tuple(dict.fromkeys(suite.needs + table.needs)),
            requires=tuple(fill_some(each, values) for each in table.requires),
            tags=tuple(dict.fromkeys(suite.tags + table.tags)),
            waivers=tuple(
                each
                for each in manifest.waivers
                if globs.matches(each.session, session.name) and globs.matches(each.launch, name)
            ),
        )


def select(sessions: Sequence[Session], selection: Selection) -> list[Session]:
    """The chosen sessions, each with only its chosen launches. Choosing nothing is an error, never a pass."""
    named = _by_name(sessions, selection.patterns)
    for option, wanted, known in (
        *((axis, getattr(selection, axis), [getattr(each, axis) for each in named]) for axis in AXES),
        ("tag", selection.tags, [tag.lower() for each in named for tag in each.tags]),
    ):
        for value in wanted:
            if value not in known:
                raise UsageError(f"--{option} {value!r} matches no session; {suggest(value, filter(None, known))}")
    named = [each for each in named if all(_allows(selection, axis, each) for axis in AXES)]
    launch_names = [launch.name for each in named for launch in each.launches]
    for pattern in selection.only:
        if named and not any(globs.matches(pattern, name) for name in launch_names):
            raise UsageError(f"--only {pattern!r} matches no launch; {suggest(pattern, launch_names)}")
    narrowed = [replace(each, launches=tuple(_chosen_launches(each, selection))) for each in named]
    if chosen := [each for each in narrowed if each.launches]:
        return chosen
    hint = " (--filter applies only to gtest and pytest launches)" if selection.filter else ""
    raise UsageError(f"together, the names and options select nothing{hint}; see `gpumatrix list`")


def passed_over(sessions: Sequence[Session], patterns: Sequence[str]) -> list[str]:
    """Why some of the globs gave no session."""
    groups = [_matching(sessions, pattern) for pattern in patterns]
    return [str(_unavailable(found[0])) for found in groups if all(each.unavailable for each in found)]


def _allows(selection: Selection, axis: str, session: Session) -> bool:
    return not getattr(selection, axis) or getattr(session, axis) in getattr(selection, axis)


def _matching(sessions: Sequence[Session], pattern: str) -> list[Session]:
    exact = [each for each in sessions if each.name == pattern]
    if found := exact or [each for each in sessions if fnmatchcase(each.name.lower(), pattern.lower())]:
        return found
    raise UsageError(f"no session is named {pattern!r}; {suggest(pattern, (each.name for each in sessions))}")


def _by_name(sessions: Sequence[Session], patterns: Sequence[str]) -> list[Session]:
    chosen: dict[str, Session] = {}
    for pattern in patterns or ["*"]:
        found = _matching(sessions, pattern)
        chosen |= {each.name: each for each in found if not each.unavailable}
        # A glob may pass over sessions that do not exist here; a session named outright may not.
        if all(each.unavailable for each in found) and not {"*", "?"} & set(pattern):
            raise _unavailable(found[0])
    if not chosen:
        raise _unavailable(found[0])
    return list(chosen.values())


def _unavailable(session: Session) -> UsageError:
    return UsageError(f"session {session.name!r} is not available: {session.unavailable}")


def _chosen_launches(session: Session, selection: Selection) -> Iterator[Launch]:
    for launch in session.launches:
        if not set(selection.tags) <= {*map(str.lower, session.parts), *launch.tags}:
            continue
        if selection.only and not any(globs.matches(pattern, launch.name) for pattern in selection.only):
            continue
        if selection.filter is None:
            yield launch
        elif launch.kind == "gtest":
            yield replace(
                launch, filter=globs.narrow_gtest_filter(launch.filter or "*", selection.filter), must_pass=()
            )
        elif launch.kind == "pytest":
            # In -k a word matches any part of a name, so gtest's stars around it add nothing.
            words = selection.filter.replace("*", "")
            both = " and ".join(f"({each})" for each in (launch.filter, words) if each)
            yield replace(launch, filter=both or None, must_pass=())
