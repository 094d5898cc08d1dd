"""Narrows the chosen sessions to this runner's shard, and to what failed last time."""

import sys
from argparse import Namespace
from dataclasses import replace

from gpumatrix.cli.commands.choosing import options_from
from gpumatrix.errors import UsageError
from gpumatrix.matrix import Session
from gpumatrix.plan import Options
from gpumatrix.plan.shards import Division, divide
from gpumatrix.projects import Project


def share_of_run(project: Project, sessions: list[Session], arguments: Namespace) -> tuple[list[Session], Options]:
    """A shard may get no session."""
    options = options_from(arguments)
    if arguments.timings:
        from gpumatrix.results.timings import read_timings  # late, as below, so that a plain plan stays quick

        options = replace(options, timings=read_timings(arguments.timings))
    if arguments.shard:
        number, count = arguments.shard
        division = Division(number, count, divide(sessions, options.timings, count))
        # With --failed its results are a later run of some launches, and not the whole shard.
        sessions, options = division.own(sessions), replace(options, division=None if options.failed else division)
    if options.failed and sessions:
        sessions = _failed(project, sessions, options, keeps_seeds=not arguments.seed)
    return sessions, options


def _failed(project: Project, sessions: list[Session], options: Options, keeps_seeds: bool) -> list[Session]:
    """By the results in --out; or, where that has none of a session, by those of its last run from this source."""
    from gpumatrix.results.collect import runs_in
    from gpumatrix.results.history import RunHistory
    from gpumatrix.results.owed import still_owed

    elsewhere = RunHistory.of(project, lambda note: print(f"gpumatrix: {note}", file=sys.stderr)).last_folders(
        project.source
    )
    owed = []
    for session in sessions:
        folders = (options.out / session.name, elsewhere.get(session.name))
        if folder := next((each for each in folders if each and each.is_dir()), None):
            try:
                owed.append(still_owed(session, runs_in(folder), keeps_seeds))
            except UsageError as error:
                raise UsageError(f"--failed: {folder}: {error}; or run {session.name} without --failed") from None
    if not owed:
        raise UsageError(
            f"--failed: {options.out} has no results of these sessions; name their folder with --out, or run them first"
        )
    if not any(session.launches for session in owed):
        raise UsageError("--failed: nothing of these failed last time, so nothing is left to run; leave it out")
    return [session for session in owed if session.launches]
