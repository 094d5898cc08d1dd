"""`run`, which runs sessions and prints their summary, and `shell` and `debug`, which build one and hand it over."""

from argparse import Namespace
from dataclasses import replace
from functools import partial

from gpumatrix.cli.commands.choosing import choose, choose_work, options_from
from gpumatrix.errors import Unavailable, UsageError
from gpumatrix.interactive.debug import Debugged, open_debugger, to_debug
from gpumatrix.interactive.ready_session import with_ready_session
from gpumatrix.interactive.shell import open_shell
from gpumatrix.matrix import Session
from gpumatrix.plan.options import Options
from gpumatrix.projects import Project, ProjectChoice
from gpumatrix.reports import github
from gpumatrix.reports.terminal import Terminal, short_path
from gpumatrix.reports.terminal.errors import interactive_exit_code, print_errors
from gpumatrix.reports.terminal.summary import summarise
from gpumatrix.results import Record, overall_exit_code
from gpumatrix.runner.run import MatrixRun
from gpumatrix.verdict.waivers import idle_test_waivers


def main(arguments: Namespace) -> int:
    if not (arguments.sessions or ProjectChoice.from_arguments(arguments).options.chooses_sessions):
        raise UsageError("the following arguments are required: SESSION; see `gpumatrix run --help`")
    project, sessions = choose(arguments)
    project.hook.check_selection(arguments.sessions, sessions)
    sessions, options = choose_work(project, sessions, arguments)
    if not sessions:
        options.out.mkdir(parents=True, exist_ok=True)  # so that `report` can be given every shard's folder
        print("shard {}/{} has nothing to run: the other shards have all the launches".format(*arguments.shard))
        return 0
    with github.guard(), Terminal() as terminal:
        if project.manifest.project.notice:
            terminal.say(project.manifest.project.notice)
        run = MatrixRun(project, sessions, options, terminal)
        records = run.execute()
        whole = [each.record.session for each in run.sessions if each.is_whole]
        run.history.save_folders(project.source, {each.record.session: each.folder for each in run.sessions}, whole)
        folders = {each.record.session: short_path(each.folder) for each in run.sessions}
        # With no launch to show, the error alone says it all.
        shown = [each for each in records if not each.exit_code or any(launch.started for launch in each.launches)]
        terminal.say_all(summarise(shown, folders))
        for waiver in idle_test_waivers(project, records):
            terminal.say(f"the waiver for test {waiver.test!r} matches no test; correct or remove it", "yellow")
        terminal.hand_over()
        print_errors(records)
    github.publish(records, folders, project.source)
    if not (exit_code := overall_exit_code(records)):
        _require_a_launch(records, options)
    return exit_code


def _require_a_launch(records: list[Record], options: Options) -> None:
    """A run in which nothing ran is not green. Of several shards, only `report` can tell that."""
    launches = [launch for record in records for launch in record.launches]
    is_one_of_several = options.division and options.division.count > 1
    if options.build_only or is_one_of_several or any(launch.ran for launch in launches):
        return
    if left_out := [launch for launch in launches if launch.left_out]:
        raise Unavailable(f"nothing ran, which --allow-skips does not accept: {left_out[0].reason}")
    raise UsageError(f"nothing ran, as every chosen launch is skipped ({launches[0].reason}); choose other launches")


def shell(arguments: Namespace) -> int:
    """Opens the environment of a session's launch, with that launch's command to paste."""
    project, session = _choose_one(arguments)
    with Terminal() as terminal:
        ending = with_ready_session(project, session, options_from(arguments), terminal, open_shell)
    return interactive_exit_code(ending)


def debug(arguments: Namespace) -> int:
    """Opens one rank of a launch under gdb or cuda-gdb, while the others run."""
    project, session = _choose_one(arguments)
    debugged = Debugged(arguments.rank)
    session = to_debug(session, debugged)
    with Terminal() as terminal:
        options = replace(options_from(arguments), build_only=False)
        ending = with_ready_session(project, session, options, terminal, partial(open_debugger, debugged=debugged))
    return interactive_exit_code(ending)


def _choose_one(arguments: Namespace) -> tuple[Project, Session]:
    project, (session, *others) = choose(arguments)
    if others:
        raise UsageError(
            f"{arguments.sessions[0]!r} matches {len(others) + 1} sessions; name one, such as {session.name!r}"
        )
    return project, session
