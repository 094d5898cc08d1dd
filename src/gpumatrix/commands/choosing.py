"""From a command line to the project and the sessions that it chooses."""

import sys
from argparse import Namespace

from gpumatrix.arguments import project_from
from gpumatrix.matrix import Selection, Session, expand, passed_over, select
from gpumatrix.project import Project


def choose(arguments: Namespace) -> tuple[Project, list[Session]]:
    project = project_from(arguments)
    sessions = expand(project.manifest)
    selection = Selection(
        arguments.sessions,
        arguments.sm,
        arguments.transport,
        arguments.family,
        arguments.tag,
        arguments.only,
        arguments.filter,
    )
    chosen = select(sessions, selection)
    for reason in passed_over(sessions, selection.patterns):
        print(f"gpumatrix: {reason}", file=sys.stderr)
    return project, chosen
