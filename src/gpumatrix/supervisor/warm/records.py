"""What the import of one module has depended on, and what it has done besides making that module."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

bootstrap: Any = sys.modules["_frozen_importlib"]


class Record:
    def __init__(self, name: str, number: int) -> None:
        self.name, self.number = name, number  # in the order in which the imports began
        self.end = 0  # the number of the first import that began after this one's end
        self.modules: dict[str, Any] = {}  # its entries in sys.modules
        self.imports: set[str] = set()
        self.files: dict[str, object] = {}  # what `file_of` gave for each top-level name that it has looked for
        self.reads: dict[str, str | None] = {}  # variables
        self.writes: dict[str, str | None] = {}
        self.defaults: set[str] = set()  # those that it has read only in order to give them a default
        self.sweeps: dict[str, dict[str, str]] = {}  # by a start of names: those variables, if it may have read any
        self.effects: list[tuple[Any, ...]] = []  # see effects.py


def file_of(name: str) -> object:
    """What an import of this top-level name would find, and how that would be loaded."""
    if name == "distutils" and any(type(finder).__name__ == "DistutilsMetaFinder" for finder in sys.meta_path):
        return None, "setuptools' own"  # whose finder would import all of setuptools, just to answer
    spec = bootstrap._find_spec(name, None)
    if spec is None:
        return None
    if not spec.has_location:
        return spec.origin, [*(spec.submodule_search_locations or ())]
    status = os.stat(spec.origin) if os.path.exists(spec.origin) else None
    loader = type(spec.loader).__name__.replace("AssertionRewritingHook", "SourceFileLoader")  # only messages differ
    return spec.origin, loader, status and (status.st_mtime_ns, status.st_size)
