"""Makes tar streams as they are sent: an image can be larger than the free memory or disk."""

import os
import tarfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from typing import IO

TarEntry = tuple[tarfile.TarInfo, IO[bytes] | None]
_CHUNK = 1 << 20
_CHUNKS_AHEAD = 128


def from_folder(folder: Path, names: Iterable[str], under: str = "") -> Iterator[TarEntry]:
    describer = tarfile.TarFile(fileobj=BytesIO(), mode="w")
    for name in names:
        path = os.path.join(folder, name)
        if (member := describer.gettarinfo(path, under + name)) is None:
            continue
        member.mtime = int(member.mtime)  # a fraction would cost an extra header
        # As Docker's own client does. A rootless or remapped daemon refuses an id past its range.
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        if not member.isfile():
            yield member, None
            continue
        with open(path, "rb") as file:
            yield member, file


def from_tar(file: IO[bytes]) -> Iterator[TarEntry]:
    with tarfile.open(fileobj=file) as archive:
        for member in archive:
            yield member, archive.extractfile(member) if member.isfile() else None


def from_bytes(files: dict[str, bytes]) -> Iterator[TarEntry]:
    for name, content in files.items():
        member = tarfile.TarInfo(name)
        member.size = len(content)
        yield member, BytesIO(content)


def stream(*sources: Iterable[TarEntry]) -> Iterator[bytes]:
    """Yields the entries as one tar stream. A name that comes again is left out, because Docker refuses it."""
    seen: set[str] = set()
    pending: list[bytes] = []
    size = 0
    for member, file in (entry for source in sources for entry in source):
        if (name := os.path.normpath(member.name)) in seen:
            continue
        seen.add(name)
        pending.append(member.tobuf())
        while file and (data := file.read(_CHUNK)):
            pending.append(data)
            size += len(data)
            if size >= _CHUNK:
                yield b"".join(pending)
                pending, size = [], 0
        pending.append(bytes(-member.size % tarfile.BLOCKSIZE))
    yield b"".join(pending) + bytes(2 * tarfile.BLOCKSIZE)


def read_ahead(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Keeps chunks in store, so that neither side waits: small files keep us busy, and large ones the daemon."""
    with ThreadPoolExecutor(max_workers=1) as reader:
        coming = deque(reader.submit(next, chunks, None) for _ in range(_CHUNKS_AHEAD))
        while chunk := coming.popleft().result():
            coming.append(reader.submit(next, chunks, None))
            yield chunk
