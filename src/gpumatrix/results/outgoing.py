"""Makes the files that launches have left fit to hand on: without secrets, and without links to other files."""

import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from gpumatrix.store.paths import opened
from gpumatrix.supervisor.scrubber import Scrubber

CHUNK = 4 << 20
_CONTROL = bytes([*range(8), *range(14, 27), *range(28, 32)])  # a tenth of random data, and rare in a log
OVERLAP = 1 << 16  # no secret is longer


def scrub_folder(folder: Path, scrubber: Scrubber, since_ns: int = 0) -> None:
    """`folder` is an entry of a session's folder, and may be a file. Links within the session's folder stay.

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
                _scrub(child, session, scrubber, since_ns)
                if status.st_ctime_ns >= since_ns:
                    _scrub_name(child, scrubber)
    elif status.st_ctime_ns < since_ns:
        return
    elif stat.S_ISLNK(mode) and not Path(os.path.realpath(path)).is_relative_to(session):
        target = os.readlink(os.fsencode(path))  # an upload, or `zip -r`, would follow it
        path.unlink()
        path.write_bytes(scrubber.scrub(b"a link to " + target + b"\n"))
    elif stat.S_ISREG(mode):
        if not os.access(path, os.R_OK):
            path.chmod(mode | stat.S_IRUSR)
        _scrub_file(path, scrubber)


def _scrub_name(path: Path, scrubber: Scrubber) -> None:
    if (name := scrubber.hide(path.name)) != path.name:
        while os.path.lexists(path.with_name(name)):
            name = f"_{name}"
        path.rename(path.with_name(name))


def _scrub_file(path: Path, scrubber: Scrubber) -> None:
    """Into a new file, since this one may be a hard link to one of the user's."""
    with path.open("rb") as file:
        head = file.read(OVERLAP)
    is_binary = len(head) - len(head.translate(None, _CONTROL)) > max(len(head) / 20, 1)
    scrub = scrubber.mask_values if is_binary else scrubber.scrub
    if (is_binary and not scrubber.values) or not _would_change(path, scrub):
        return
    whole_values = scrubber.mask_values if is_binary else scrubber.replace_values
    with path.open("rb") as file, NamedTemporaryFile(dir=path.parent, delete=False) as new:
        rest = b""
        while chunk := file.read(CHUNK):
            data = whole_values(rest + chunk)
            kept_back = max(0, len(data) - OVERLAP)
            cut = data.rfind(b"\n", max(0, kept_back - OVERLAP), kept_back) + 1 or kept_back
            new.write(scrub(data[:cut]))
            rest = data[cut:]
        new.write(scrub(rest))
    shutil.copymode(path, new.name)
    os.replace(new.name, path)


def _would_change(path: Path, scrub: Callable[[bytes], bytes]) -> bool:
    with path.open("rb") as file:
        window = b""
        while chunk := file.read(CHUNK):
            window = window[-OVERLAP:] + chunk
            if scrub(window) != window:
                return True
    return False
