"""Makes a folder of results fit for actions/upload-artifact, which gives up at the first file that it cannot take."""

import errno
import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

# What Windows cannot have in a name, and bytes that are no UTF-8.
_REFUSED = re.compile(r'[":<>|*?\r\n\udc80-\udcff]')
_LONGEST_NAME = 255


def make_uploadable(path: Path) -> None:
    """Renames, and opens for reading, whatever the tests left in and below it. Nothing is lost."""
    with suppress(OSError):  # one file that cannot be mended must not keep the others from it
        if path.is_symlink():
            if _cannot_be_followed(path):
                _replace_with_note(path)
        elif path.is_dir():
            _allow(path, stat.S_IRWXU)
            for child in list(path.iterdir()):
                make_uploadable(child)
        else:
            _allow(path, stat.S_IRUSR)
    with suppress(OSError):
        if _REFUSED.search(path.name):
            path.rename(_free_name(path))


def _allow(path: Path, bits: int) -> None:
    mode = path.stat().st_mode
    if mode & bits != bits:
        path.chmod(mode | bits)


def _cannot_be_followed(link: Path) -> bool:
    """The upload follows links, and what lies behind one is not ours to rename."""
    try:
        link.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return any(_REFUSED.search(name) for _, folders, files in os.walk(link) for name in (*folders, *files))


def _replace_with_note(link: Path) -> None:
    target = os.readlink(os.fsencode(link))
    link.unlink()
    link.write_bytes(b"a link to " + target + b"\n")


def _free_name(path: Path) -> Path:
    escaped = _REFUSED.sub(lambda found: quote(os.fsencode(found[0])), path.name)
    ending = escaped.encode()[-(_LONGEST_NAME - 8) :].decode(errors="ignore")
    free, number = path.with_name(ending), 1
    while os.path.lexists(free):
        number += 1
        free = path.with_name(f"{number}-{ending}")
    return free
