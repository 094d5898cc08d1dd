"""Turns a command line into the project, the sessions and the options that it chooses."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from gpumatrix.errors import UsageError, suggest
from gpumatrix.frameworks import globs
from gpumatrix.machine.host import inspect_host
from gpumatrix.manifest.tables import AXES
from gpumatrix.matrix import Selection, Session, expand, passed_over, select
from gpumatrix.plan.options import DEFAULT_OUT, Options
from gpumatrix.plan.placement import place
from gpumatrix.plan.shards import Division, divide
from gpumatrix.projects import Project, ProjectChoice, project_from
from gpumatrix.store.paths import digest

if TYPE_CHECKING:
    from gpumatrix.results import Record


def choose(arguments: Namespace) -> tuple[Project, list[Session]]:
    if "runtime" in arguments:  # `matrix` hands Pyxis' options on to its jobs
        follow_pyxis(arguments)
    project = project_from(arguments)
    sessions = expand(project.manifest)
    selection = Selection(
        arguments.sessions,
        axes=narrowed_axes(arguments),
        tags=arguments.tag,
        only=arguments.only,
        filter=arguments.filter,
    )
    any_gpu = "any_gpu" in arguments and arguments.any_gpu  # only the commands that run something have it
    host = cache(inspect_host)

    def fits_host(session: Session) -> bool:
        return not place(project.manifest, session, host(), "auto", any_gpu).left_out

    chosen = project.hook.narrow(select(sessions, selection), fits_host, any_gpu)
    warnings = [*project.warnings, *passed_over(sessions, selection.patterns), *_idle_waivers(project, sessions)]
    for warning in (*warnings, *project.hook.remarks(chosen)):
        from gpumatrix.reports.github import inert  # late, so that listing stays quick
        from gpumatrix.reports.wording import printable

        print(f"gpumatrix: {inert(printable(warning))}", file=sys.stderr)
    return project, chosen


def _idle_waivers(project: Project, sessions: list[Session]) -> Iterator[str]:
    """Yields a warning for each of the user's waivers that matches no launch."""
    all_launches = [launch for session in sessions for launch in session.launches]
    used = {waiver for launch in all_launches for waiver in (*launch.waivers, *launch.waivers_by_sm)}
    for waiver in project.own_waivers:
        if waiver in used:
            continue
        matching = [session for session in sessions if globs.matches(waiver.session, session.name)]
        if not matching:
            hint = suggest(waiver.session, (session.name for session in sessions))
            yield f"the waiver for session {waiver.session!r} matches no session; {hint}"
        elif launches := [launch.name for session in matching for launch in session.launches]:
            yield f"the waiver for launch {waiver.launch!r} matches no launch; {suggest(waiver.launch, launches)}"


def narrowed_axes(arguments: Namespace) -> dict[str, list[str]]:
    axes = {axis: list(getattr(arguments, axis)) for axis in AXES}
    for axis, values in arguments.axis:
        axes.setdefault(axis, []).extend(values)
    return axes


def slurm_arguments(arguments: Namespace) -> tuple[str, ...]:
    if arguments.slurm_args and not arguments.cluster:
        raise UsageError("--slurm-args is for a cluster; add --cluster slurm")
    return tuple(arguments.slurm_args)


def follow_pyxis(arguments: Namespace) -> None:
    """Turns an image that is given the way of Pyxis into --runtime enroot and --image."""
    if not getattr(arguments, "cluster", None):
        return
    from gpumatrix.cluster.pyxis import take_image  # late, so that listing stays quick

    image, arguments.slurm_args = take_image(arguments.slurm_args)
    if not image:
        return
    runtime = getattr(arguments, "runtime", None)
    if arguments.image not in (None, image) or runtime not in (None, "enroot"):
        other = f"--runtime {runtime}" if runtime not in (None, "enroot") else f"--image {arguments.image}"
        raise UsageError(f"Pyxis' --container-image names {image}, which {other} contradicts; leave one of them out")
    arguments.image, arguments.runtime = image, "enroot"


def options_from(arguments: Namespace) -> Options:
    if "slurm_args" in arguments:  # `shell` has no cluster
        slurm_arguments(arguments)
    return replace(
        Options.from_values(vars(arguments)),
        image=arguments.image,
        project_arguments=ProjectChoice.from_arguments(arguments).arguments(),
        by_nox="GPUMATRIX_BY_NOX" in os.environ,
    )


def choose_work(project: Project, sessions: list[Session], arguments: Namespace) -> tuple[list[Session], Options]:
    """Reads the options, and narrows the sessions to this runner's shard and to what failed last time.

    A shard may get no session.
    """
    options = options_from(arguments)
    if arguments.timings:
        from gpumatrix.results.runs.timings import read_timings

        options = replace(options, timings=read_timings(arguments.timings))
    if arguments.shard:
        division = _division(sessions, options, *arguments.shard)
        # With --failed its results are a later run of some launches, and not the whole shard.
        sessions, options = division.own(sessions), replace(options, division=None if options.failed else division)
    if options.failed and sessions:
        sessions = _failed_last_time(project, sessions, options, arguments)
    return sessions, options


def _division(sessions: list[Session], options: Options, number: int, count: int) -> Division:
    shards = divide(sessions, options.timings, count)
    work = {session.name: [launch.as_json() for launch in session.launches] for session in sessions}
    spread = [f"{session}/{launch}" for session in shards for launch, each in shards[session].items() if len(each) > 1]
    test_times = {name: options.timings[name].tests for name in spread if name in options.timings}
    return Division(number, count, shards, digest(work, options.build_only, test_times))


def _failed_last_time(
    project: Project, sessions: list[Session], options: Options, arguments: Namespace
) -> list[Session]:
    from gpumatrix.reports.terminal.errors import print_note
    from gpumatrix.results.history import RunHistory
    from gpumatrix.results.runs.merging import narrow_to_failed
    from gpumatrix.results.source.provenance import record_of_current_code

    folders = RunHistory.of(project, print_note).last_folders(project.source)
    out, is_named = options.out.resolve(), arguments.out is not DEFAULT_OUT
    runs = {each.name: _last_runs(out / each.name, is_named, folders.get(each.name, [])) for each in sessions}
    if not any(runs.values()):
        raise UsageError(
            f"--failed: {options.out} has no results of these sessions; name their folder with --out, or run them first"
        )
    today = record_of_current_code(project)
    owed = [
        narrow_to_failed(session, runs[session.name], today, keeps_seeds=not arguments.seed) for session in sessions
    ]
    if not any(session.launches for session in owed):
        raise UsageError("--failed: nothing of these failed last time, so nothing is left to run; leave it out")
    if unknown := [name for name, records in runs.items() if not records]:
        more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
        print_note(f"--failed leaves out {unknown[0]}{more}, of which there are no earlier results")
    return [session for session in owed if session.launches]


def _last_runs(own: Path, is_named: bool, known: list[Path]) -> list["Record"]:
    """Returns the records that --failed goes by, the oldest first.

    `known` are the folders of the last runs from this source, and `own` is that of --out. Results in `own` that were
    made elsewhere are taken by themselves, if --out names them or they are the newest.
    """
    if not own.is_dir() or own in known:
        return _runs_in(known)
    if is_named or not known:
        return _runs_in([own])
    if not (last := _runs_in(known)):
        raise UsageError(f"--failed: the last results were in {known[-1]}, which is gone; name others with --out")
    return max(last, _runs_in([own]), key=lambda records: records[-1].started)


def _runs_in(folders: list[Path]) -> list["Record"]:
    from gpumatrix.results.runs.collect import runs_in

    records = []
    for folder in filter(Path.is_dir, folders):
        try:
            records += runs_in(folder)
        except UsageError as error:
            raise UsageError(f"--failed: {folder}: {error}; or run that session without --failed") from None
    return sorted(records, key=lambda record: record.started)
