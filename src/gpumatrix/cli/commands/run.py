"""`run`, which runs sessions and prints their summary."""

from argparse import Namespace

from gpumatrix.cli.commands.choosing import choose, choose_work
from gpumatrix.errors import Unavailable, UsageError
from gpumatrix.plan.options import Options
from gpumatrix.projects import ProjectChoice
from gpumatrix.reports import github
from gpumatrix.reports.terminal import Terminal, short_path
from gpumatrix.reports.terminal.errors import print_errors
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
