"""Recognises the files whose compression hides a secret from every search that gpumatrix can make."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress

# By how a file starts. Parquet and ORC also encode strings in ways of their own.
_UNSEARCHABLE = {
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "RAR": rb"Rar!\x1a\x07",
    "LZ4": rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18",
    "lzip": rb"LZIP\x01",
    "lzop": rb"\x89LZO\0",
    "LZF": rb"ZV\x01.{4}[\0-\x1f]",
    "compress": rb"\x1f\x9d[\x89-\x90]",
    "Snappy": rb"\xff\x06\0\0sNaPpY|\x82SNAPPY\0",
    "Blosc": rb".\xa8b2frame",
    "Parquet": rb"PAR1[\0-\x1f]|PARE...\0",  # the second is encrypted
    "ORC": rb"ORC.*[\0-\x06]",
    "compressed Avro": rb"Obj\x01(?=.*avro\.codec(?!\x08null))",
}
_BY_SUFFIX = {"br": "Brotli", "snappy": "Snappy", "deflate": "bare deflate", "lzma": "bare LZMA"}
_SHORT_MAGIC = ("LZF", "compress", "ORC")  # one of a tensor's many compressed chunks may start so by chance
_MAGIC = re.compile(b"|".join(b"(%s)" % each for each in _UNSEARCHABLE.values()), re.DOTALL)
# With its flags and the size of its first block, so that no tensor has one by chance. Arrow's files hold these.
_LZ4_FRAME = re.compile(rb"\x04\x22\x4d\x18[\x40-\x7d][\x40\x50\x60\x70](.{5}\0\0\0)?...[\0-\x40][\0\x80]", re.DOTALL)
_BLOSC_HEADER = re.compile(rb"[\x02-\x06]\x01.{10}(.{4})", re.DOTALL)  # it has no magic, but ends with its whole size
_PDF_FILTER = re.compile(rb"/(LZWDecode|ASCII85Decode|Encrypt)\b")

_HDF5 = b"\x89HDF\r\n\x1a\n"
_HDF5_STARTS = (0, *(512 << power for power in range(7)))  # a block of the user's may come first
# The header of a dataset's "filter pipeline" message in either version of object headers, and the message's start.
_HDF5_PIPELINE = re.compile(rb"\x0b(?=(?:\0(..).\0\0\0|(..)[\0\x01](?:..)??)([\x01\x02])([\x01-\x20]))", re.DOTALL)
_HDF5_SEARCHABLE = {1, 3, 307, 32015}  # deflate, a checksum, bzip2 and Zstandard


class CannotSearch(Exception):
    """A file cannot be shown to be free of secrets, nor be made so. The message says why."""


def require_searchable(head: bytes, size: int, chunk: bytes, is_embedded: bool) -> None:
    """Raises CannotSearch if a file's head, or one of its chunks, shows a compression that we cannot undo."""
    name = _unsearchable(head, size, chunk)
    if name and not (is_embedded and name in _SHORT_MAGIC):
        raise CannotSearch(f"gpumatrix cannot unpack {name}")


def require_searchable_name(name: str) -> None:
    """Raises CannotSearch for a compression that has no header, and shows only in a file's name."""
    if compression := _BY_SUFFIX.get(name.rpartition(".")[2].lower() if "." in name else ""):
        raise CannotSearch(f"gpumatrix cannot unpack {compression}")


def _unsearchable(head: bytes, size: int, chunk: bytes) -> str | None:
    if magic := _MAGIC.match(head):
        return list(_UNSEARCHABLE)[(magic.lastindex or 0) - 1]
    if (blosc := _BLOSC_HEADER.match(head)) and int.from_bytes(blosc[1], "little") == size:
        return "Blosc"
    if head.startswith(b"%PDF") and (found := _PDF_FILTER.search(chunk)):
        return f"a PDF with {found[1].decode()}"
    is_hdf5 = any(head.startswith(_HDF5, start) for start in _HDF5_STARTS)
    if is_hdf5 and (others := set(_hdf5_filters(chunk)) - _HDF5_SEARCHABLE):
        return "shuffled HDF5" if others == {2} else f"HDF5's filter {max(others)}"
    # A program, or its core dump, may have a frame that is none of a test's making.
    return "LZ4" if not head.startswith(b"\x7fELF") and _LZ4_FRAME.search(chunk) else None


def _hdf5_filters(chunk: bytes) -> Iterator[int]:
    """Yields the filters of all datasets. A pipeline is one only if it has the size that its header gives."""
    for found in _HDF5_PIPELINE.finditer(chunk):
        size, start = int.from_bytes(found[1] or found[2], "little"), found.start(3)
        with suppress(struct.error):
            filters, length = _read_pipeline(chunk[start : start + size])
            if size - 8 < length <= size:
                yield from filters


def _read_pipeline(message: bytes) -> tuple[list[int], int]:
    """Returns the ids of a pipeline's filters, and its length in bytes."""
    version, count = struct.unpack_from("BB", message)
    filters, position = [], 8 if version == 1 else 2
    for _ in range(count):
        (number,) = struct.unpack_from("<H", message, position)
        if version == 1 or number >= 256:
            name, flags, values = struct.unpack_from("<HHH", message, position + 2)
            position += 8 + name
        else:
            flags, values = struct.unpack_from("<HH", message, position + 2)
            position += 6
        if flags > 1 or not number:
            raise struct.error("no filter")
        position += 4 * (values + values % 2 if version == 1 else values)
        filters.append(number)
    return filters, position
