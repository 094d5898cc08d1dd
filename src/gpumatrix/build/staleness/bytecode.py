"""Keeps Python from running the bytecode of a file that has changed since."""

import os
from contextlib import suppress
from pathlib import Path

from gpumatrix.workspace.folders import Workspace


def remove_stale_bytecode(workspace: Workspace) -> None:
    """Python compares only the size and the whole seconds of the modification time, and an edit may keep both."""
    folders = {str(workspace.repository): workspace.repository, str(workspace.tree): workspace.tree}
    folders[workspace.values["source"]] = workspace.source
    for inside, on_host in folders.items():
        top = workspace.bytecode / inside.lstrip("/")
        for parent, _, names in os.walk(top):
            originals = on_host / Path(parent).relative_to(top)
            for name in names:
                with suppress(OSError):
                    original = os.stat(originals / f"{name.partition('.')[0]}.py")
                    if original.st_ctime_ns >= os.stat(Path(parent, name)).st_mtime_ns:
                        os.unlink(Path(parent, name))
