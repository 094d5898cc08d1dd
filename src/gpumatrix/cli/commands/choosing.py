"""From a command line to the project, the sessions and the options that it chooses."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from gpumatrix.cli.arguments import project_choice, project_from, slurm_arguments
from gpumatrix.errors import UsageError, suggest
from gpumatrix.frameworks import globs
from gpumatrix.machine.host import inspect_host
from gpumatrix.manifest.tables import AXES
from gpumatrix.matrix import Selection, Session, expand, passed_over, select
from gpumatrix.plan import Options, place
from gpumatrix.plan.command_line import project_arguments
from gpumatrix.projects import Project


def choose(arguments: Namespace) -> tuple[Project, list[Session]]:
    project = project_from(arguments)
    sessions = expand(project.manifest)
    selection = Selection(
        arguments.sessions,
        axes=narrowed_axes(arguments),
        tags=arguments.tag,
        only=arguments.only,
        filter=arguments.filter,
    )
    chosen = select(sessions, selection)
    if project.runs_one_launch:
        chosen = [_first_that_fits(project, chosen, arguments)]
    for reason in (*project.warnings, *passed_over(sessions, selection.patterns), *_idle_waivers(project, sessions)):
        from gpumatrix.reports.github import inert  # late, so that listing stays quick
        from gpumatrix.reports.wording import printable

        print(f"gpumatrix: {inert(printable(reason))}", file=sys.stderr)
    return project, chosen


def _idle_waivers(project: Project, sessions: list[Session]) -> Iterator[str]:
    """A word on each of the user's waivers that matches no launch."""
    used = {waiver for session in sessions for launch in session.launches for waiver in launch.waivers}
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
    for axis, values in getattr(arguments, "axis", ()):
        axes.setdefault(axis, []).extend(values)
    return axes


def _first_that_fits(project: Project, sessions: list[Session], arguments: Namespace) -> Session:
    """With one launch. Where none fits this host, the first says why."""
    host, any_gpu = inspect_host(), getattr(arguments, "any_gpu", False)
    each_alone = [replace(session, launches=(launch,)) for session in sessions for launch in session.launches]
    # Without a GPU, a test that is also listed for one would do less, or nothing.
    each_alone = [each for each in each_alone if each.gpus] or each_alone
    fitting = (each for each in each_alone if not place(project.manifest, each, host, "auto", any_gpu).left_out)
    return next(fitting, each_alone[0])


def require_readable(project: Project, arguments: Namespace) -> None:
    """A glob must not go green without a session that a typo has taken away."""
    for name in project.unreadable:
        if any(fnmatchcase(name.lower(), pattern.lower()) for pattern in arguments.sessions or ["*"]):
            raise UsageError(f"{name} is among the sessions, and its file cannot be read; mend it, or leave it out")


def choose_one(arguments: Namespace) -> tuple[Project, Session]:
    project, (session, *others) = choose(arguments)
    if others:
        raise UsageError(
            f"{arguments.sessions[0]!r} matches {len(others) + 1} sessions; name one, such as {session.name!r}"
        )
    return project, session


def options_from(arguments: Namespace) -> Options:
    options = Options(
        runtime=arguments.runtime,
        device=arguments.device,
        toolchain=arguments.toolchain,
        slots=arguments.slots,
        jobs=arguments.jobs,
        fail_fast=arguments.fail_fast,
        filter=arguments.filter,
        env=dict(arguments.env),
        timeout_scale=arguments.timeout_scale,
        out=arguments.out.expanduser(),
        build_only=arguments.build_only,
        rebuild=arguments.rebuild,
        allow_skips=arguments.allow_skips,
        image=arguments.image,
        project_arguments=project_arguments(project_choice(arguments)),
        by_nox="GPUMATRIX_BY_NOX" in os.environ,
        test_timeout=arguments.test_timeout,
        resume=not arguments.no_resume,
        diagnose=not arguments.no_diagnose,
        wrapper=arguments.wrapper,
        sanitize=arguments.sanitize,
        follow=arguments.follow,
        retries=arguments.retries,
        fail_flaky=arguments.fail_flaky,
        repeat=arguments.repeat,
        failed=arguments.failed,
        any_gpu=arguments.any_gpu,
        record_untracked=arguments.record_untracked,
        cluster=getattr(arguments, "cluster", None),
        slurm_args=slurm_arguments(arguments),
        one_host=getattr(arguments, "one_host", False),
    )
    return replace(options, seed=arguments.seed) if arguments.seed else options
