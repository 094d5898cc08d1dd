"""Tar streams that are made as they are sent: an image can be larger than the free memory or disk."""

import tarfile
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path
from typing import IO

Entry = tuple[tarfile.TarInfo, IO[bytes] | None]
_CHUNK = 1 << 20


def from_folder(folder: Path, names: Iterable[str], under: str = "") -> Iterator[Entry]:
    describer = tarfile.TarFile(fileobj=BytesIO(), mode="w")
    for name in names:
        if (member := describer.gettarinfo(folder / name, under + name)) is None:
            continue
        member.mtime = int(member.mtime)  # a fraction would cost an extra header
        # As Docker's own client does. A rootless or remapped daemon refuses an id past its range.
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        if not member.isfile():
            yield member, None
            continue
        with open(folder / name, "rb") as file:
            yield member, file


def from_tar(file: IO[bytes]) -> Iterator[Entry]:
    with tarfile.open(fileobj=file) as archive:
        for member in archive:
            yield member, archive.extractfile(member) if member.isfile() else None


def from_bytes(files: dict[str, bytes]) -> Iterator[Entry]:
    for name, content in files.items():
        member = tarfile.TarInfo(name)
        member.size = len(content)
        yield member, BytesIO(content)


def stream(*sources: Iterable[Entry]) -> Iterator[bytes]:
    """A name that comes again is left out, because Docker refuses it."""
    seen: set[Path] = set()
    pending = bytearray()
    for member, file in (entry for source in sources for entry in source):
        if (name := Path(member.name)) in seen:
            continue
        seen.add(name)
        pending += member.tobuf()
        while file and (data := file.read(_CHUNK)):
            pending += data
            if len(pending) >= _CHUNK:
                yield bytes(pending)
                pending.clear()
        pending += bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)
