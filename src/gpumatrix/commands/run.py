"""`run`."""

import os
from argparse import Namespace
from dataclasses import replace

from gpumatrix.cli import print_error
from gpumatrix.commands.choosing import choose
from gpumatrix.errors import ExitCode
from gpumatrix.execution.run import Run
from gpumatrix.options import Options
from gpumatrix.reports import github
from gpumatrix.reports.summary import summarise
from gpumatrix.reports.terminal import Terminal, short_path
from gpumatrix.results import Record, overall_exit_code


def main(arguments: Namespace) -> int:
    project, sessions = choose(arguments)
    with github.guard(), Terminal() as terminal:
        if project.manifest.project.notice:
            terminal.say(project.manifest.project.notice)
        run = Run(project, sessions, options_from(arguments), terminal)
        records = run.execute()
        folders = {each.record.session: short_path(each.folder) for each in run.sessions}
        # With no launch to show, the error alone says it all.
        shown = [each for each in records if not each.exit_code or any(launch.started for launch in each.launches)]
        terminal.say_all(summarise(shown, folders))
        terminal.hand_over()
        print_errors(records)
    github.publish(records, folders, project.source)
    return overall_exit_code(records)


def print_errors(records: list[Record]) -> None:
    errors = [record.error for record in records if record.error]
    for record in (each for each in records if each.exit_code == ExitCode.ENVIRONMENT):
        left_out = [launch for launch in record.launches if launch.left_out]
        if left_out:
            what = left_out[0].name + (f" and {len(left_out) - 1} more" if len(left_out) > 1 else "")
            what = "every launch" if len(left_out) == len(record.launches) else what
            errors.append(f"{record.session} left out {what}: {left_out[0].reason} (--allow-skips accepts that)")
    for error in dict.fromkeys(errors):
        print_error(error)


def options_from(arguments: Namespace) -> Options:
    chosen = [
        ("-C", getattr(arguments, "folder", None)),
        ("--source", arguments.source),
        ("--models", arguments.models),
    ]
    chosen += [("--image", arguments.image), *(("--waivers", path) for path in arguments.waivers)]
    by_nox = "GPUMATRIX_BY_NOX" in os.environ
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
        project_arguments=tuple(word for name, value in chosen if value for word in (name, str(value))),
        by_nox=by_nox,
    )
    return replace(options, seed=arguments.seed) if arguments.seed else options
