"""Takes the secrets out of one file, of any size, and out of what it holds compressed."""

import bz2
import gzip
import lzma
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from zipfile import BadZipFile, ZipFile

from gpumatrix.supervisor.scrubber import Scrubber

CHUNK = 4 << 20
OVERLAP = 1 << 16  # no secret is longer
_CONTROL = bytes([*range(8), *range(14, 27), *range(28, 32)])  # a tenth of random data, and rare in a log
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".tgz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Of an archive that is cut short, damaged or encrypted.
_UNREADABLE = (EOFError, OSError, zlib.error, lzma.LZMAError, BadZipFile, RuntimeError)

_Content = Callable[[], Iterator[bytes]]  # in chunks, from its start


def scrub_file(path: Path, scrubber: Scrubber) -> None:
    if opener := _OPENERS.get(path.suffix):
        _scrub_stream(path, opener, partial(_unpacked, partial(opener, path)), scrubber)
    elif _starts_as_zip(path):
        with suppress(BadZipFile, NotImplementedError, ValueError), ZipFile(path) as archive:
            _scrub_zip(path, archive, scrubber)
    _scrub_stream(path, open, partial(_stored, path), scrubber)


def _starts_as_zip(path: Path) -> bool:
    """`is_zipfile` would also take a program or a core dump that ends in one."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _scrub_stream(path: Path, opener: Callable[..., Any], content: _Content, scrubber: Scrubber) -> None:
    if _holds_secret(content, scrubber):
        with _replacing(path) as new, opener(new, "wb") as file:
            file.writelines(_scrubbed(content, scrubber))


def _scrub_zip(path: Path, archive: ZipFile, scrubber: Scrubber) -> None:
    members = {member: partial(_unpacked, partial(archive.open, member)) for member in archive.infolist()}
    if any(_holds_secret(content, scrubber) for content in members.values()):
        with _replacing(path) as new, ZipFile(new, "w") as new_archive:
            for member, content in members.items():
                with new_archive.open(copy(member), "w") as file:
                    file.writelines(_scrubbed(content, scrubber))


@contextmanager
def _replacing(path: Path) -> Iterator[str]:
    """A new file takes its place, since this one may be a hard link to one of the user's."""
    with NamedTemporaryFile(dir=path.parent, delete=False) as new:
        yield new.name
    shutil.copymode(path, new.name)
    os.replace(new.name, path)


def _stored(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk


def _unpacked(open_packed: Callable[[], Any]) -> Iterator[bytes]:
    """As much as can be read."""
    chunk = bytearray()
    with suppress(*_UNREADABLE), open_packed() as file:
        while piece := file.read1(CHUNK):
            chunk += piece
            if len(chunk) >= CHUNK:
                yield bytes(chunk)
                chunk.clear()
    yield bytes(chunk)


def _is_binary(content: _Content) -> bool:
    head = next(content(), b"")[:OVERLAP]
    is_tar = head[257:262] == b"ustar"  # its members must keep their lengths
    return is_tar or len(head) - len(head.translate(None, _CONTROL)) > max(len(head) / 20, 1)


def _holds_secret(content: _Content, scrubber: Scrubber) -> bool:
    is_binary = _is_binary(content)
    if is_binary and not scrubber.values:
        return False
    scrub = scrubber.mask_values if is_binary else scrubber.scrub
    window = b""
    for chunk in content():
        window = window[-OVERLAP:] + chunk
        if scrub(window) != window:
            return True
    return False


def _scrubbed(content: _Content, scrubber: Scrubber) -> Iterator[bytes]:
    is_binary = _is_binary(content)
    scrub = scrubber.mask_values if is_binary else scrubber.scrub
    whole_values = scrubber.mask_values if is_binary else scrubber.replace_values
    rest = b""
    for chunk in content():
        data = whole_values(rest + chunk)
        kept_back = max(0, len(data) - OVERLAP)
        cut = data.rfind(b"\n", max(0, kept_back - OVERLAP), kept_back) + 1 or kept_back
        yield scrub(data[:cut])
        rest = data[cut:]
    yield scrub(rest)
