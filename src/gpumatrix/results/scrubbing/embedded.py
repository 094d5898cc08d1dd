"""Searches the compressed data within a file of another format, such as PNG, PDF or HDF5, for secrets."""

import bz2
import lzma
import re
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from typing import IO, Any

from gpumatrix.results.scrubbing.formats import CannotSearch, require_searchable
from gpumatrix.results.scrubbing.limits import CHUNK, DEEPEST, OVERLAP, UnpackingBudget
from gpumatrix.supervisor.scrubber import Scrubber

_FIRST_PIECE = 256  # nearly all that only looks like a stream fails within so many bytes
_REPEAT = 1 << 12
_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields that follow it
_KERNING = re.compile(rb"\)\s*-?[\d.]+\s*\(")


class _Inflater:
    """zlib's decompressor, with the interface that those of bz2, lzma and zstd share."""

    def __init__(self, window_bits: int) -> None:
        self._zlib = zlib.decompressobj(window_bits)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        unpacked = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.needs_input, self.eof, self.unused_data = (
            len(unpacked) < max_length,
            self._zlib.eof,
            self._zlib.unused_data,
        )
        return unpacked


def zstd_module() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


# Each format's decompressor, by how its streams start. A pattern that starts with a literal is searched far quicker.
_Streams = dict[re.Pattern[bytes], Callable[[], Any]]
_ZIP_MEMBER = re.compile(rb"PK\x03\x04....\x08\0.{20}", re.DOTALL)
_STREAMS: _Streams = {
    re.compile(rb"x[\x01^\x9c\xda]"): partial(_Inflater, zlib.MAX_WBITS),
    re.compile(rb"\x1f\x8b\x08"): partial(_Inflater, zlib.MAX_WBITS + 16),
    _ZIP_MEMBER: partial(_Inflater, -zlib.MAX_WBITS),
    re.compile(rb"\x28\xb5\x2f\xfd"): lambda: zstd_module().ZstdDecompressor(),
    re.compile(rb"BZh\d1AY&SY"): bz2.BZ2Decompressor,
    re.compile(rb"\xfd7zXZ\0"): lzma.LZMADecompressor,
}
# libpng and some writers of PDF give zlib a smaller window, and so another header, where the data is short.
_SMALL_HEADERS = [bytes([first, flags]) for first in range(8, 0x78, 16) for flags in range(256) if not flags & 0x20]
_SMALL_WINDOW = re.compile(b"|".join(re.escape(each) for each in _SMALL_HEADERS if int.from_bytes(each) % 31 == 0))


class HoldsSecret(CannotSearch):
    def __init__(self) -> None:
        super().__init__("it holds one in a form that cannot be overwritten")


def search_embedded(file: IO[bytes], scrubber: Scrubber, budget: UnpackingBudget) -> None:
    """Raises CannotSearch unless the compressed data in the file is shown to hold none of the scrubber's values."""
    _Search(scrubber, budget).search(file, depth=0)


class _Search:
    def __init__(self, scrubber: Scrubber, budget: UnpackingBudget) -> None:
        self._scrubber, self._budget = scrubber, budget
        self._is_pdf = False

    def search(self, file: IO[bytes], depth: int) -> None:
        if depth > DEEPEST:
            raise CannotSearch(f"it has more than {DEEPEST} compressed streams within each other")
        head, size = _read(file, 0, OVERLAP), file.seek(0, 2)
        streams = _STREAMS
        if head.startswith((b"\x89PNG", b"%PDF")):
            streams = streams | {_SMALL_WINDOW: partial(_Inflater, zlib.MAX_WBITS)}
            self._is_pdf |= head.startswith(b"%PDF")
        searched = dict.fromkeys(streams, 0)  # up to where, for each kind of stream
        for offset in range(0, size, CHUNK):
            chunk = _read(file, offset, CHUNK + OVERLAP)
            require_searchable(head, size, chunk, is_embedded=depth > 0)
            if self._is_pdf:
                self._check_pdf_text(chunk)
            for start, decompressor in streams.items():
                position, failed = max(searched[start] - offset, 0), None
                while (found := start.search(chunk, position)) and found.start() < CHUNK:
                    at = found.start()
                    header = len(found[0]) + sum(_ZIP_HEADER.unpack(found[0])) if start is _ZIP_MEMBER else 0
                    end = self._search_stream(file, offset + at + header, decompressor(), depth)
                    position = end - offset if end else _after_false_start(chunk, at, failed)
                    failed = None if end else at
                searched[start] = offset + position

    def _search_stream(self, file: IO[bytes], start: int, decompressor: Any, depth: int) -> int | None:
        """Searches as much as can be unpacked from there on. Returns the stream's end, if it is a whole one."""
        content, position = bytearray(), start
        for piece, position in _unpack(file, start, decompressor):  # noqa: B007
            self._budget.spend(len(piece))
            content += piece
            if len(content) >= 16 * CHUNK:
                self._search_content(bytes(content), depth)
                del content[:-CHUNK]
        self._search_content(bytes(content), depth)
        return position - len(decompressor.unused_data) if decompressor.eof else None

    def _search_content(self, content: bytes, depth: int) -> None:
        if content:
            self._check(content)
            self.search(BytesIO(content), depth + 1)

    def _check_pdf_text(self, data: bytes) -> None:
        """A PDF may have its text in UTF-16, and in pieces with the spaces between them."""
        self._check(_KERNING.sub(b"", self._scrubber.mask_values(data)).replace(b"\0", b""))

    def _check(self, data: bytes) -> None:
        if self._scrubber.mask_values(data) != data:
            raise HoldsSecret


def _read(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _unpack(file: IO[bytes], position: int, decompressor: Any) -> Iterator[tuple[bytes, int]]:
    """Yields pieces of a stream until it ends or turns out to be none, each with how far the file has been read."""
    size = _FIRST_PIECE
    while not decompressor.eof:
        packed = b""
        if decompressor.needs_input:
            if not (packed := _read(file, position, size)):
                return
            position, size = position + len(packed), min(size * 4, OVERLAP)
        try:
            piece = decompressor.decompress(packed, CHUNK)
        except Exception:  # each format has an error of its own
            return
        yield piece, position


def _after_false_start(chunk: bytes, at: int, last: int | None) -> int:
    """Says where to search on. A tensor full of one number may have the same false start in each element."""
    repeats = last is not None and chunk.startswith(chunk[last : last + 2 * _REPEAT], at)
    return at + (_REPEAT if repeats else 1)
