"""Narrows the chosen sessions to this runner's shard, and to what failed last time."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpumatrix.cli.arguments import DEFAULT_OUT
from gpumatrix.cli.commands.choosing import options_from
from gpumatrix.errors import UsageError
from gpumatrix.matrix import Session
from gpumatrix.plan import Options
from gpumatrix.plan.shards import Division, divide
from gpumatrix.projects import Project
from gpumatrix.store.paths import digest

if TYPE_CHECKING:
    from gpumatrix.results import Record


def share_of_run(project: Project, sessions: list[Session], arguments: Namespace) -> tuple[list[Session], Options]:
    """A shard may get no session."""
    options = options_from(arguments)
    if arguments.timings:
        from gpumatrix.results.runs.timings import read_timings

        options = replace(options, timings=read_timings(arguments.timings))
    if arguments.shard:
        number, count = arguments.shard
        division = Division(number, count, divide(sessions, options.timings, count), _work(sessions, options))
        # With --failed its results are a later run of some launches, and not the whole shard.
        sessions, options = division.own(sessions), replace(options, division=None if options.failed else division)
    if options.failed and sessions:
        sessions = _failed(project, sessions, options, arguments)
    return sessions, options


def _work(sessions: list[Session], options: Options) -> str:
    launches = {session.name: [launch.as_json() for launch in session.launches] for session in sessions}
    return digest(launches, options.build_only)


def _failed(project: Project, sessions: list[Session], options: Options, arguments: Namespace) -> list[Session]:
    from gpumatrix.reports.errors import print_note
    from gpumatrix.results.history import RunHistory
    from gpumatrix.results.runs.owed import still_owed
    from gpumatrix.results.source.provenance import record_of_today

    folders = RunHistory.of(project, print_note).last_folders(project.source)
    out, is_named = options.out.resolve(), arguments.out is not DEFAULT_OUT
    runs = {each.name: _last_runs(out / each.name, is_named, folders.get(each.name, [])) for each in sessions}
    if not any(runs.values()):
        raise UsageError(
            f"--failed: {options.out} has no results of these sessions; name their folder with --out, or run them first"
        )
    today = record_of_today(project)
    owed = [still_owed(session, runs[session.name], today, keeps_seeds=not arguments.seed) for session in sessions]
    if not any(session.launches for session in owed):
        raise UsageError("--failed: nothing of these failed last time, so nothing is left to run; leave it out")
    if unknown := [name for name, records in runs.items() if not records]:
        more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
        print_note(f"--failed leaves out {unknown[0]}{more}, of which there are no earlier results")
    return [session for session in owed if session.launches]


def _last_runs(own: Path, is_named: bool, known: list[Path]) -> list["Record"]:
    """The oldest first. `known` are the folders of the last runs from this source, and `own` is that of --out.

    Results in `own` that were made elsewhere are taken by themselves, if --out names them or they are the newest.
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
