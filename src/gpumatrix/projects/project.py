"""A project: a manifest, and the folders that it speaks of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpumatrix.manifest.tables import Manifest
from gpumatrix.matrix import Session


@dataclass(frozen=True)
class Project:
    manifest: Manifest
    root: Path  # {project}: the project's own files
    source: Path  # {source}: the code under test
    models: Path | None = None
    check: Callable[[Sequence[Session]], None] | None = None  # may refuse sessions before anything is built
