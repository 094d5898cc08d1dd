"""A project: a manifest, and the folders that it speaks of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpumatrix.manifest.tables import Manifest, Waiver
from gpumatrix.matrix import Session
from gpumatrix.matrix.checkout_options import CheckoutOptions


@dataclass(frozen=True)
class Project:
    manifest: Manifest
    root: Path  # {project}: the project's own files
    source: Path  # {source}: the code under test
    models: Path | None = None
    check: Callable[[Sequence[Session]], None] | None = None  # may refuse sessions before anything is built
    options: CheckoutOptions = CheckoutOptions()
    package: str | None = None  # what is under test, where that is not built from the source
    warnings: tuple[str, ...] = ()  # about files that could not be read
    unreadable: tuple[str, ...] = ()  # the sessions that such files would have given
    runs_one_launch: bool = False  # its launches are alternatives, in the order of preference
    own_waivers: tuple[Waiver, ...] = ()  # those of the manifest's that the user wrote
