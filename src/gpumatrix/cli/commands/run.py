"""`run`."""

from argparse import Namespace
from typing import TYPE_CHECKING

from gpumatrix import _released
from gpumatrix.cli.commands.choosing import choose, require_readable
from gpumatrix.cli.commands.narrowing import share_of_run
from gpumatrix.errors import UsageError
from gpumatrix.execution.run import Run
from gpumatrix.reports import github
from gpumatrix.reports.errors import print_errors
from gpumatrix.reports.summary import summarise
from gpumatrix.reports.terminal import Terminal, short_path
from gpumatrix.results import overall_exit_code

if not TYPE_CHECKING:
    __getattr__ = _released.moved_names(__name__)


def main(arguments: Namespace) -> int:
    if not (arguments.sessions or arguments.stage or arguments.test):
        raise UsageError("the following arguments are required: SESSION; see `gpumatrix run --help`")
    project, sessions = choose(arguments)
    sessions, options = share_of_run(project, sessions, arguments)
    if not sessions:
        options.out.mkdir(parents=True, exist_ok=True)  # so that `report` can be given every shard's folder
        print("shard {}/{} has nothing to run: there are fewer launches than shards".format(*arguments.shard))
        return 0
    with github.guard(), Terminal() as terminal:
        if project.manifest.project.notice:
            terminal.say(project.manifest.project.notice)
        run = Run(project, sessions, options, terminal)
        records = run.execute()
        whole = [each.record.session for each in run.sessions if each.is_whole]
        run.history.save_folders(project.source, {each.record.session: each.folder for each in run.sessions}, whole)
        folders = {each.record.session: short_path(each.folder) for each in run.sessions}
        # With no launch to show, the error alone says it all.
        shown = [each for each in records if not each.exit_code or any(launch.started for launch in each.launches)]
        terminal.say_all(summarise(shown, folders))
        terminal.hand_over()
        print_errors(records)
    github.publish(records, folders, project.source)
    if not (exit_code := overall_exit_code(records)):
        require_readable(project, arguments)
    return exit_code
