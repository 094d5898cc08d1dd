"""Adds to a shell command what `bash -e -o pipefail` lacks, so that no failure in it goes unseen.

The added words call the functions of supervisor/shell/guards.sh. They add no line.
"""

import re

from gpumatrix.frameworks.shell.starts import kept_python_path, noted_starts
from gpumatrix.frameworks.shell.statuses import awaited_jobs, kept_statuses
from gpumatrix.frameworks.shell.syntax import parse

_MAY_LOSE_A_STATUS = re.compile(r"&&.*[;\n]\s*\S|[;\n].*&&|(^|\s)! |\bwait\b", re.DOTALL)
_EXPORTS_FUNCTIONS = re.compile(r"\b(export|declare|typeset) +-[a-z]*f|\bset +-[a-z]*a")
_REFUSAL = (
    "echo 'gpumatrix: cannot parse this command, and so cannot keep the shell from dropping a failure in it."
    " Check its syntax, or move it into a script.' >&2; exit 2"
)


def guarded(command: str, notes_starts: bool = False) -> str | None:
    """Returns the command with its guards, or None if it needs none.

    With `notes_starts` it also leaves a note of each program that it starts, for supervisor/output/starts.py.
    """
    if not notes_starts and not _MAY_LOSE_A_STATUS.search(command) and "PYTHONPATH=" not in command:
        return None
    if not (script := parse(command)):
        return _REFUSAL if _MAY_LOSE_A_STATUS.search(command) else None
    insertions = [*awaited_jobs(script), *kept_statuses(script), *kept_python_path(script)]
    if notes_starts:
        insertions += noted_starts(script)
    if not insertions:
        return None
    start = "gpumatrix_export_functions; " if _EXPORTS_FUNCTIONS.search(command) else ""
    return start + script.with_insertions(insertions)
