"""`lock`: pins the packages of every environment in gpumatrix.lock."""

from argparse import Namespace

from gpumatrix.environment import lock_file
from gpumatrix.errors import plural
from gpumatrix.projects import project_from
from gpumatrix.reports.terminal import Terminal, short_path
from gpumatrix.reports.terminal.errors import print_errors
from gpumatrix.runner.locking import LockFailed, lock_entries, still_fitting


def main(arguments: Namespace) -> int:
    project = project_from(arguments)
    path = project.root / lock_file.FILE_NAME
    try:
        with Terminal() as terminal:
            entries = lock_entries(project, arguments.runtime, terminal)
    except LockFailed as failure:
        print_errors([failure.record])
        return failure.record.exit_code
    if not entries and not path.exists():
        print("nothing to lock: the manifest has no [environment], and the built-in toolchain is pinned already")
        return 0
    lock_file.write_lock(project.root, [*entries, *still_fitting(project, entries)])
    for entry in entries:
        conda, pip = plural(len(entry.pins.conda), "conda package"), plural(len(entry.pins.pip), "pip package")
        print(f"{entry.title} ({entry.pins.variant}, {entry.pins.platform}): {conda} and {pip}")
    print(f"wrote {short_path(path)}")
    return 0
