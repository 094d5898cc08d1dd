"""Finds the caller's home folder and name. In a container or on a cluster, a uid often has neither."""

import os
import pwd
from pathlib import Path

from gpumatrix.errors import Unavailable


def complete_environment() -> None:
    """Sets HOME, without which Open MPI does not start, and a name for getpass.getuser(), which torch calls."""
    os.environ["HOME"] = str(home())
    if not (os.environ.get("USER") or os.environ.get("LOGNAME") or _passwd_entry()):
        os.environ["USER"] = os.environ["LOGNAME"] = f"uid-{os.getuid()}"


def home() -> Path:
    given = os.environ.get("HOME", "")
    if given and (given != "/" or os.access(given, os.W_OK)):  # Docker gives an unknown uid the home /
        return Path(given)
    entry = _passwd_entry()
    if entry and os.access(entry.pw_dir, os.W_OK):
        return Path(entry.pw_dir)
    folder = private_folder("set HOME to a folder of your own") / "home"
    folder.mkdir(exist_ok=True)
    return folder


def private_folder(remedy: str) -> Path:
    """Returns a folder that only the caller can enter, with a short and plain path."""
    folder = Path(f"/tmp/gpumatrix-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        raise Unavailable(f"{folder} belongs to another user; {remedy}")
    return folder


def _passwd_entry() -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(os.getuid())
    except KeyError:
        return None
