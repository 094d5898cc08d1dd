"""Names the caller's home and gpumatrix's own folders, and writes, reads and removes the files in them."""

import hashlib
import json
import os
import pwd
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from gpumatrix.errors import Unavailable
from gpumatrix.store.file_uses import own_read
from gpumatrix.store.limits import LARGEST_RESULTS, TooLarge, read_limited

PACKAGE = Path(__file__).resolve().parents[1]
_DEEPEST_RMTREE = 100  # shutil.rmtree takes a stack frame and a descriptor for each level


def bundled() -> Path:
    """The folder with gpumatrix.toml, docker/, constraints/ and the reference suites: in the wheel, or the checkout."""
    packaged = PACKAGE / "bundled"
    return packaged if packaged.is_dir() else PACKAGE.parents[1]


def cache() -> Path:
    # Written out, not asked of platformdirs: the noxfile needs it before any dependency is installed.
    if chosen := os.environ.get("GPUMATRIX_CACHE"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or home() / ".cache", "gpumatrix").expanduser().resolve()


def locks() -> Path:
    """The folder of the GPUs' locks. All users of the host share it, so it follows neither HOME nor TMPDIR."""
    return Path(os.environ.get("GPUMATRIX_LOCKS") or "/tmp/gpumatrix-locks").expanduser().resolve()


def digest(*parts: object) -> str:
    """A short name for cache entries, made from all that they depend on."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def write_whole(path: Path, text: str) -> None:
    """Replaces a file atomically: readers see the old text or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(8).hex()}")  # nodes that share it may have the same pids
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_or_empty(path: Path) -> bytes:
    with suppress(OSError), own_read(path):
        return path.read_bytes()
    return b""


def walk(top: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Walks like os.walk, at any depth. That recurses before Python 3.12."""
    pending = [str(top)]
    while pending:
        for folder, folders, files in islice(os.walk(pending.pop()), 1):
            yield folder, folders, files
            inner = (os.path.join(folder, name) for name in reversed(folders))
            pending += [path for path in inner if not os.path.islink(path)]


def remove(path: Path) -> None:
    """Removes a file, a link or a folder, whatever rights a test has taken from the folders in and around it."""
    with opened(path.parent):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
            return
        open_up(path)
        deep = []
        for parent, folders, _ in walk(path):
            for name in folders:
                open_up(Path(parent, name))
            if parent.count("/") > len(path.parts) + _DEEPEST_RMTREE:
                deep.append(parent)
        for folder in reversed(deep):
            shutil.rmtree(folder)
        shutil.rmtree(path)


def open_up(folder: Path) -> int | None:
    """Gives a folder's owner every right on it. Returns the mode that it had, if that changed."""
    with suppress(OSError):  # whatever needed the rights will say so
        mode = folder.lstat().st_mode
        if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            folder.chmod(mode | stat.S_IRWXU)
            return mode
    return None


@contextmanager
def opened(folder: Path) -> Iterator[None]:
    """Gives a folder's owner every right on it during the block."""
    mode = open_up(folder)
    try:
        yield
    finally:
        if mode is not None:
            folder.chmod(mode)


def read_state(path: Path, shape: Any = None) -> dict[str, Any]:
    """Reads a JSON object that we cached. It is empty if missing, damaged or not of the type `shape`."""
    try:
        state = json.loads(read_limited(path, LARGEST_RESULTS))
    except (OSError, ValueError, RecursionError, TooLarge):
        return {}
    if shape is not None and not _has_shape(state, shape):
        return {}
    return state if isinstance(state, dict) else {}


def _has_shape(value: object, shape: Any) -> bool:
    import msgspec  # late: the noxfile needs this module before any dependency is installed

    try:
        msgspec.convert(value, shape)
    except msgspec.ValidationError:
        return False
    return True


def python_calling(function: str, python: str, root: Path = PACKAGE.parent) -> list[str]:
    """A command that calls `module:function` of this copy of gpumatrix, installed or not, without PYTHONPATH."""
    module, name = function.split(":")
    code = f"import sys; sys.path[0:1] = [sys.argv.pop(1)]; from {module} import {name}; {name}()"
    return [python, "-c", code, str(root)]


def complete_environment() -> None:
    """Sets HOME, without which Open MPI does not start, and a name for getpass.getuser(), which torch calls."""
    os.environ["HOME"] = str(home())
    if not (os.environ.get("USER") or os.environ.get("LOGNAME") or _passwd_entry()):
        os.environ["USER"] = os.environ["LOGNAME"] = f"uid-{os.getuid()}"


def home() -> Path:
    """The caller's home folder. In a container or on a cluster, a uid often has none."""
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
