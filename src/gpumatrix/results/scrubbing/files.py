"""Takes the secrets out of one file, of any size, and out of the files that are packed in it."""

import bz2
import gzip
import lzma
import os
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, Literal, Self
from zipfile import BadZipFile, ZipFile, ZipInfo

from gpumatrix.results.scrubbing.embedded import search_embedded, zstd_module
from gpumatrix.results.scrubbing.formats import CannotSearch
from gpumatrix.results.scrubbing.limits import CHUNK, DEEPEST, OVERLAP, UnpackingBudget
from gpumatrix.supervisor.scrubber import Scrubber

_CONTROL = bytes([*range(8), *range(14, 27), *range(28, 32)])  # a tenth of random data, and rare in a log
_ZIP_START = re.compile(rb"(#!.*\n)?PK\x03\x04")  # `is_zipfile` would also take a core dump that ends in a zip file
_Scrub = Callable[[bytes], bytes]


def _open_zstd(path: Path, mode: Literal["rb", "wb"] = "rb") -> Any:
    return zstd_module().open(path, mode)


class _ZlibFile:
    """A file that is one bare zlib stream, as joblib writes them."""

    def __init__(self, path: Path, mode: Literal["rb", "wb"] = "rb") -> None:
        self._file = path.open(mode)
        self._unpacker, self._packer = zlib.decompressobj(), zlib.compressobj()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            if self._file.writable():
                self._file.write(self._packer.flush())

    def write(self, data: bytes) -> None:
        self._file.write(self._packer.compress(data))

    def read1(self, size: int) -> bytes:
        while not self._unpacker.eof:
            packed = self._unpacker.unconsumed_tail or self._file.read(size)
            piece = self._unpacker.decompress(packed, size)
            if piece or not packed:
                return piece
        if self._unpacker.unused_data or self._file.read(1):
            raise zlib.error("other data follows its zlib stream")
        return b""


# The function that opens each format, by a pattern for the first bytes of a file.
_COMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x5d\0\0[\0-\xff]{2}\xff{8}": partial(lzma.open, format=lzma.FORMAT_ALONE),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
}


def scrub_file(path: Path, scrubber: Scrubber) -> None:
    _FileScrubber(scrubber).scrub(path, depth=0)


class _FileScrubber:
    """Unpacks each archive into temporary files, scrubs those, and packs them again if one held a secret."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._budget = UnpackingBudget()

    def scrub(self, path: Path, depth: int) -> bool:
        """Scrubs one file, and returns whether it has changed."""
        with path.open("rb") as file:
            head = file.read(OVERLAP)
        scrub_archive = self._archive_scrubber(head)
        if not scrub_archive:
            if self._scrubber.values:
                with path.open("rb") as file:
                    search_embedded(file, self._scrubber, self._budget)
            return _scrub_bytes(path, *_methods_for(head, self._scrubber))
        if depth == DEEPEST:
            raise CannotSearch(f"it has more than {DEEPEST} archives within each other")
        try:
            with TemporaryDirectory(dir=path.parent) as scratch:
                repacked = scrub_archive(path, Path(scratch), depth + 1)
        except CannotSearch:
            raise
        except Exception as error:  # each format has errors of its own, and the disk may be full
            raise CannotSearch(f"it is damaged, or there is no room to unpack it ({error})") from None
        if not self._scrubber.values:
            return repacked
        mask = self._scrubber.mask_values
        return _scrub_bytes(path, mask, mask) or repacked  # for the names and comments in it

    def _archive_scrubber(self, head: bytes) -> Callable[[Path, Path, int], bool] | None:
        for magic, opener in _COMPRESSORS.items():
            if re.match(magic, head):
                return partial(self._scrub_compressed, opener)
        if zip_start := _ZIP_START.match(head):
            return partial(self._scrub_zip, zip_start[1] or b"")
        if _is_tar(head):
            return self._scrub_tar
        return partial(self._scrub_compressed, _ZlibFile) if _is_zlib(head) else None

    def _scrub_packed(self, packed: IO[bytes], unpacked: Path, depth: int) -> bool:
        """Copies as much as can be read, and scrubs the copy."""
        with packed, unpacked.open("wb") as file:
            while piece := _next_piece(packed):
                self._budget.spend(file.write(piece))
        return self.scrub(unpacked, depth)

    def _scrub_compressed(self, opener: Callable[..., Any], path: Path, scratch: Path, depth: int) -> bool:
        if not self._scrub_packed(opener(path), scratch / "content", depth):
            return False
        with _replacing(path) as new, opener(new, "wb") as file, (scratch / "content").open("rb") as content:
            shutil.copyfileobj(content, file)
        return True

    def _scrub_zip(self, shebang: bytes, path: Path, scratch: Path, depth: int) -> bool:
        try:
            with ZipFile(path) as archive:
                comment = archive.comment
                copies = {member: scratch / str(number) for number, member in enumerate(archive.infolist())}
                changed = [self._scrub_packed(archive.open(member), file, depth) for member, file in copies.items()]
        except (BadZipFile, RuntimeError, ValueError):
            raise CannotSearch(
                "it holds a zip file that is damaged, cut short, encrypted or of an unknown kind"
            ) from None
        if not any(changed):
            return False
        with _replacing(path) as new, new.open("wb") as output:
            output.write(shebang)
            _write_zip(output, copies, comment)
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


def _is_tar(head: bytes) -> bool:
    with suppress(tarfile.HeaderError):
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
        return True
    return head[257:].startswith((b"ustar\0", b"ustar  \0"))  # its first header is damaged


def _is_zlib(head: bytes) -> bool:
    """Tells a zlib stream by unpacking its start, since text and tensors may begin with the same two bytes."""
    if not head.startswith((b"x\x01", b"x^", b"x\x9c", b"x\xda")):
        return False
    unpacker = zlib.decompressobj()
    try:
        unpacker.decompress(head)
    except zlib.error:
        return False
    return unpacker.eof or _is_binary(head)


def _next_piece(packed: Any) -> bytes:
    try:
        return bytes(packed.read1(1 << 16))
    except (EOFError, tarfile.ReadError):  # it was cut short, as when its writer was killed
        return b""


def _write_zip(output: IO[bytes], copies: dict[ZipInfo, Path], comment: bytes) -> None:
    with ZipFile(output, "w") as archive:
        archive.comment = comment
        for member, file in copies.items():
            with archive.open(copy(member), "w") as packed, file.open("rb") as content:
                shutil.copyfileobj(content, packed)


def _scrub_header(member: tarfile.TarInfo, scrubber: Scrubber) -> bool:
    """Hides secrets in a member's names, which cannot be overwritten in place because of the header's checksum."""
    names = [member.name, member.linkname, member.uname, member.gname]
    hidden = [scrubber.hide(name) for name in names]
    member.name, member.linkname, member.uname, member.gname = hidden
    member.pax_headers = {}
    return hidden != names


def _add_to_tar(archive: tarfile.TarFile, member: tarfile.TarInfo, file: Path) -> None:
    if not member.isfile():
        archive.addfile(member)
        return
    member.type, member.size = tarfile.REGTYPE, file.stat().st_size
    with file.open("rb") as content:
        archive.addfile(member, content)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Gives a new file that then takes the place of this one, which may be a hard link to a file of the user's."""
    with TemporaryDirectory(dir=path.parent) as scratch:
        new = Path(scratch, path.name)  # gzip stores the name
        yield new
        shutil.copymode(path, new)
        os.replace(new, path)


def _is_binary(head: bytes) -> bool:
    return _count_controls(head) > max(len(head) / 20, 1)


def _count_controls(data: bytes) -> int:
    return len(data) - len(data.translate(None, _CONTROL))


def _methods_for(head: bytes, scrubber: Scrubber) -> tuple[_Scrub | None, _Scrub]:
    """Chooses how to hide all secrets in a file that starts so, and how to hide only whole values.

    Only plain text may get shorter. A pickle or an array of strings is mostly text too, but holds lengths and offsets.
    In binary data a token's shape would match by chance.
    """
    if not _count_controls(head):
        return scrubber.scrub, scrubber.replace_values
    mask = partial(_mask_numpy_values, scrubber) if head.startswith(b"\x93NUMPY") else scrubber.mask_values
    if _is_binary(head):
        return mask if scrubber.values else None, mask
    return lambda data: _scrub_in_place(scrubber, mask(data)), mask


def _mask_numpy_values(scrubber: Scrubber, data: bytes) -> bytes:
    """Masks values also in NumPy's arrays of `str`, which have four bytes for each character."""
    for value in scrubber.values:
        for encoding in ("utf-32-le", "utf-32-be"):
            data = data.replace(value.encode(encoding, "surrogatepass"), ("*" * len(value)).encode(encoding))
    return scrubber.mask_values(data)


def _scrub_in_place(scrubber: Scrubber, data: bytes) -> bytes:
    """Hides what `scrub` does, with as many stars as keep all other bytes where they are."""
    scrubbed = scrubber.scrub(data)
    if scrubbed == data:
        return data
    first, *middle, last = re.split(rb"\*{3,}", scrubbed)
    masked = bytearray(first)
    for piece in middle:
        masked += b"*" * (data.find(piece, len(masked)) - len(masked)) + piece
    return bytes(masked.ljust(len(data) - len(last), b"*") + last)


def _scrub_bytes(path: Path, scrub: _Scrub | None, hide_values: _Scrub) -> bool:
    if not scrub or not _holds_secret(path, scrub):
        return False
    with _replacing(path) as new, new.open("wb") as file:
        rest = b""
        for chunk in _chunks(path):
            data = hide_values(rest + chunk)
            kept_back = max(0, len(data) - OVERLAP)
            cut = data.rfind(b"\n", max(0, kept_back - OVERLAP), kept_back) + 1 or kept_back
            file.write(scrub(data[:cut]))
            rest = data[cut:]
        file.write(scrub(rest))
    return True


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk


def _holds_secret(path: Path, scrub: _Scrub) -> bool:
    window = b""
    for chunk in _chunks(path):
        window = window[-OVERLAP:] + chunk
        if scrub(window) != window:
            return True
    return False
