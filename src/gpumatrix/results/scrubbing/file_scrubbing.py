"""Takes the secrets out of one file, of any size, and out of the files that are packed in it."""

import bz2
import gzip
import lzma
import os
import re
import shutil
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import IO, Any, Literal
from zipfile import BadZipFile, ZipFile

from gpumatrix.supervisor.scrubber import Scrubber

CHUNK = 4 << 20
OVERLAP = 1 << 16  # no secret is longer
DEEPEST = 8  # archives within each other
MOST_UNPACKED = 16 << 30  # bytes, from one file
_CONTROL = bytes([*range(8), *range(14, 27), *range(28, 32)])  # a tenth of random data, and rare in a log


def _open_zstd(path: Path | str, mode: Literal["rb", "wb"] = "rb") -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.open(path, mode)


# By a pattern for the first bytes of a file.
_COMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
}
_OTHER_ARCHIVES = {b"7z\xbc\xaf\x27\x1c": "7z", b"Rar!\x1a\x07": "RAR", b"\x04\x22\x4d\x18": "LZ4", b"LZIP\x01": "lzip"}


class CannotSearch(Exception):
    """A file holds an archive that cannot be unpacked. The message says why."""


def scrub_file(path: Path, scrubber: Scrubber) -> None:
    _Search(scrubber).scrub(path, depth=0)


class _Search:
    """Unpacks each archive into temporary files, scrubs those, and packs them again if one held a secret."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._unpacked = 0  # bytes

    def scrub(self, path: Path, depth: int) -> bool:
        """Returns whether the file has changed."""
        with path.open("rb") as file:
            head = file.read(OVERLAP)
        scrub_archive = self._archive_scrubber(head)
        if not scrub_archive:
            return _scrub_bytes(path, self._scrubber, _is_binary(head))
        if depth == DEEPEST:
            raise CannotSearch(f"it has more than {DEEPEST} archives within each other")
        with TemporaryDirectory(dir=path.parent) as scratch:
            repacked = scrub_archive(path, Path(scratch), depth + 1)
        return _scrub_bytes(path, self._scrubber, is_binary=True) or repacked  # the names and comments in it

    def _archive_scrubber(self, head: bytes) -> Callable[[Path, Path, int], bool] | None:
        for magic, name in _OTHER_ARCHIVES.items():
            if head.startswith(magic):
                raise CannotSearch(f"gpumatrix cannot unpack {name}")
        for magic, opener in _COMPRESSORS.items():
            if re.match(magic, head):
                return partial(self._scrub_compressed, opener)
        if head.startswith(b"PK\x03\x04"):  # `is_zipfile` would also take a program or a core dump that ends in one
            return self._scrub_zip
        return self._scrub_tar if head[257:262] == b"ustar" else None

    def _scrub_packed(self, packed: IO[bytes], unpacked: Path, depth: int) -> bool:
        """Copies as much as can be read, and scrubs the copy."""
        with packed, unpacked.open("wb") as file:
            while piece := _next_piece(packed):
                self._unpacked += file.write(piece)
                if self._unpacked > MOST_UNPACKED:
                    raise CannotSearch(f"it unpacks to more than {MOST_UNPACKED >> 30} GiB")
        return self.scrub(unpacked, depth)

    def _scrub_compressed(self, opener: Callable[..., Any], path: Path, scratch: Path, depth: int) -> bool:
        if not self._scrub_packed(opener(path), scratch / "content", depth):
            return False
        with _replacing(path) as new, opener(new, "wb") as file, (scratch / "content").open("rb") as content:
            shutil.copyfileobj(content, file)
        return True

    def _scrub_zip(self, path: Path, scratch: Path, depth: int) -> bool:
        try:
            with ZipFile(path) as archive:
                copies = {member: scratch / str(number) for number, member in enumerate(archive.infolist())}
                changed = [self._scrub_packed(archive.open(member), file, depth) for member, file in copies.items()]
        except (BadZipFile, RuntimeError, ValueError):
            raise CannotSearch("it holds a zip file that is cut short, encrypted or of an unknown kind") from None
        if not any(changed):
            return False
        with _replacing(path) as new, ZipFile(new, "w") as archive:
            for member, file in copies.items():
                with archive.open(copy(member), "w") as packed, file.open("rb") as content:
                    shutil.copyfileobj(content, packed)
        return True

    def _scrub_tar(self, path: Path, scratch: Path, depth: int) -> bool:
        copies: dict[tarfile.TarInfo, Path] = {}
        changed = False
        with suppress(tarfile.TarError), tarfile.open(path, "r:", ignore_zeros=True) as archive:
            for number, member in enumerate(archive):
                copies[member] = scratch / str(number)
                if member.isfile() and (packed := archive.extractfile(member)):
                    changed |= self._scrub_packed(packed, copies[member], depth)
                changed |= _scrub_header(member, self._scrubber)
        if not changed:
            return False
        with _replacing(path) as new, tarfile.open(new, "w") as archive:
            for member, file in copies.items():
                _add_to_tar(archive, member, file)
        return True


def _next_piece(packed: Any) -> bytes:
    try:
        return bytes(packed.read1(1 << 16))
    except (EOFError, tarfile.ReadError):  # it was cut short, as when its writer was killed
        return b""
    except Exception as error:  # each format has errors of its own
        raise CannotSearch(f"it is damaged ({error})") from None


def _scrub_header(member: tarfile.TarInfo, scrubber: Scrubber) -> bool:
    """A name that was overwritten in place would spoil the header's checksum."""
    before = member.name, member.linkname
    member.name, member.linkname, member.pax_headers = *map(scrubber.hide, before), {}
    return (member.name, member.linkname) != before


def _add_to_tar(archive: tarfile.TarFile, member: tarfile.TarInfo, file: Path) -> None:
    if not member.isfile():
        archive.addfile(member)
        return
    member.type, member.size = tarfile.REGTYPE, file.stat().st_size
    with file.open("rb") as content:
        archive.addfile(member, content)


@contextmanager
def _replacing(path: Path) -> Iterator[str]:
    """A new file takes its place, since this one may be a hard link to one of the user's."""
    with NamedTemporaryFile(dir=path.parent, delete=False) as new:
        yield new.name
    shutil.copymode(path, new.name)
    os.replace(new.name, path)


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk


def _is_binary(head: bytes) -> bool:
    return len(head) - len(head.translate(None, _CONTROL)) > max(len(head) / 20, 1)


def _scrub_bytes(path: Path, scrubber: Scrubber, is_binary: bool) -> bool:
    """In a binary file nothing may move."""
    scrub = scrubber.mask_values if is_binary else scrubber.scrub
    if (is_binary and not scrubber.values) or not _holds_secret(path, scrub):
        return False
    whole_values = scrubber.mask_values if is_binary else scrubber.replace_values
    with _replacing(path) as new, open(new, "wb") as file:
        rest = b""
        for chunk in _chunks(path):
            data = whole_values(rest + chunk)
            kept_back = max(0, len(data) - OVERLAP)
            cut = data.rfind(b"\n", max(0, kept_back - OVERLAP), kept_back) + 1 or kept_back
            file.write(scrub(data[:cut]))
            rest = data[cut:]
        file.write(scrub(rest))
    return True


def _holds_secret(path: Path, scrub: Callable[[bytes], bytes]) -> bool:
    window = b""
    for chunk in _chunks(path):
        window = window[-OVERLAP:] + chunk
        if scrub(window) != window:
            return True
    return False
