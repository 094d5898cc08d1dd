"""`run`."""

from argparse import Namespace

from gpumatrix.cli.commands.choosing import choose, options_from
from gpumatrix.execution.run import Run
from gpumatrix.reports import github
from gpumatrix.reports.errors import print_errors
from gpumatrix.reports.summary import summarise
from gpumatrix.reports.terminal import Terminal, short_path
from gpumatrix.results import overall_exit_code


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
