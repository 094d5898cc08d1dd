"""Reads single sections of a program or a library, which may be far too large to search whole."""

from __future__ import annotations

import struct
from contextlib import suppress
from typing import BinaryIO

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_HEADER = struct.Struct("<6s34xQ10x3H")  # the magic; the section table's offset, entry size, length and names
_SECTION = struct.Struct("<I20xQQ")  # its name, offset and size


def section(path: str, name: str) -> bytes:
    """The section's content. Empty where it is missing, or the file is no ELF file."""
    with suppress(OSError, ValueError, IndexError, OverflowError, struct.error), open(path, "rb") as file:
        magic, table_offset, entry_size, count, names_index = _HEADER.unpack(file.read(_HEADER.size))
        if magic != _MAGIC:
            return b""
        table = _read(file, table_offset, entry_size * count)
        entries = [_SECTION.unpack_from(table, index * entry_size) for index in range(count)]
        names = _read(file, *entries[names_index][1:])
        for name_offset, offset, size in entries:
            if names.startswith(f"{name}\0".encode(), name_offset):
                return _read(file, offset, size)
    return b""


def dynamic_names(path: str) -> bytes:
    """The names of the libraries that the file needs, and of the symbols that it imports and exports."""
    return section(path, ".dynstr")


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(min(size, 1 << 30))
