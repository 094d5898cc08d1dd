"""Reads and writes gpumatrix.lock, which has the versions for each environment of a manifest."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.manifest.tables import Image
from gpumatrix.store.limits import read_limited
from gpumatrix.store.paths import digest, write_whole
from gpumatrix.store.pins import Pins

FILE_NAME = "gpumatrix.lock"
FORMAT = 1
REMEDY = "run `gpumatrix lock`"


@dataclass(frozen=True)
class LockEntry:
    title: str  # only for people
    image: str  # a hash, since an image's name may give away a private registry
    pins: Pins


@dataclass(frozen=True)
class _Header:
    format: int


@dataclass(frozen=True)
class _Content(_Header):
    environments: list[LockEntry]


def image_key(image: Image) -> str:
    return "" if image == Image() else digest(asdict(image))


def read_lock(root: Path) -> list[LockEntry] | None:
    """Returns the lock's entries, or None where the project has no lock."""
    import msgspec  # late: the noxfile needs this module before any dependency is installed

    path = root / FILE_NAME
    if not path.exists():
        return None
    try:
        content = read_limited(path, remedy=REMEDY)
        if (number := msgspec.json.decode(content, type=_Header).format) != FORMAT:
            raise UsageError(f"{path} has format {number}, and this gpumatrix reads {FORMAT}; update it, or {REMEDY}")
        entries = msgspec.json.decode(content, type=_Content).environments
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged ({error}); {REMEDY}") from None
    for entry in entries:
        if misshapen := entry.pins.misshapen():
            raise UsageError(f"{path} is damaged ({misshapen[0]!r:.100} is no name with a version); {REMEDY}")
    return entries


def write_lock(root: Path, entries: list[LockEntry]) -> None:
    ordered = sorted(entries, key=lambda entry: (entry.pins.platform, entry.title, entry.pins.variant))
    write_whole(root / FILE_NAME, json.dumps(asdict(_Content(FORMAT, ordered)), indent=2) + "\n")
