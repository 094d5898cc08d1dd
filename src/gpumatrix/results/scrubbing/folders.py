"""Makes the files that launches have left fit to hand on: without secrets, and without links to other files."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from gpumatrix.results.scrubbing.files import scrub_file
from gpumatrix.results.scrubbing.formats import CannotSearch, require_searchable_name
from gpumatrix.store.locks import using
from gpumatrix.store.paths import cache, digest, opened
from gpumatrix.supervisor.scrubber import Scrubber


def scrub_folder(folder: Path, scrubber: Scrubber, since_ns: int = 0) -> None:
    """Scrubs one entry of a session's folder, which may also be a file. Links within the session's folder stay.

    What last changed before `since_ns`, by the file system's clock, is left alone.
    """
    with suppress(FileNotFoundError):
        _scrub(folder, Path(os.path.realpath(folder.parent)), scrubber, since_ns)


def _scrub(path: Path, session: Path, scrubber: Scrubber, since_ns: int) -> None:
    status = path.lstat()
    mode = status.st_mode
    if stat.S_ISDIR(mode):
        with opened(path):
            for child in list(path.iterdir()):
                with suppress(FileNotFoundError):  # a file that has just gone must not end the search
                    renamed = _scrub_name(child, scrubber) if status.st_ctime_ns >= since_ns else child
                    _scrub(renamed, session, scrubber, since_ns)
    elif status.st_ctime_ns < since_ns:
        return
    elif stat.S_ISLNK(mode):
        _scrub_link(path, session, scrubber)
    elif stat.S_ISREG(mode):
        if not os.access(path, os.R_OK):
            path.chmod(mode | stat.S_IRUSR)
        try:
            scrub_file(path, scrubber)
            require_searchable_name(path.name)
        except CannotSearch as reason:
            if scrubber.values:
                _withhold(path, str(reason), scrubber)


def _scrub_link(link: Path, session: Path, scrubber: Scrubber) -> None:
    target, destination = os.readlink(link), Path(os.path.realpath(link))
    if not destination.is_relative_to(session):  # an upload, or `zip -r`, would follow it
        link.unlink()
        link.write_bytes(scrubber.scrub(os.fsencode(f"a link to {target}\n")))
    elif scrubber.hide(target) != target:
        link.unlink()
        link.symlink_to(scrubber.hide(os.path.relpath(destination, os.path.realpath(link.parent))))


def _withhold(path: Path, reason: str, scrubber: Scrubber) -> None:
    """Moves the file out of the results, and leaves a note."""
    with using(cache() / "withheld" / digest(path, path.stat().st_ctime_ns)) as folder:
        folder.chmod(0o700)
        kept = shutil.move(path, folder / path.name)
    note = f"This file could not be cleared of secrets: {reason}. It was moved to {kept}\n"
    name = os.fsencode(path.name)[:240] + b".withheld.txt"  # a name has at most 255 bytes
    path.with_name(os.fsdecode(name)).write_bytes(scrubber.scrub(os.fsencode(note)))


def _scrub_name(path: Path, scrubber: Scrubber) -> Path:
    if (name := scrubber.hide(path.name)) == path.name:
        return path
    while os.path.lexists(path.with_name(name)):
        name = f"_{name}"
    return path.rename(path.with_name(name))
