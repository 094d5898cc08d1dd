"""How a build's inputs differ from those of the build before."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from gpumatrix.store.sources import Index


@dataclass(frozen=True)
class Changes:
    added: Index
    removed: Index
    edited: Index
    unchanged: Index

    @classmethod
    def between(cls, before: Index, now: Index) -> Self:
        kept = {path: file for path, file in now.items() if path in before}
        return cls(
            added={path: file for path, file in now.items() if path not in before},
            removed={path: file for path, file in before.items() if path not in now},
            edited={path: file for path, file in kept.items() if file.content != before[path].content},
            unchanged={path: file for path, file in kept.items() if file.content == before[path].content},
        )

    def without_edits(self, paths: Collection[str]) -> Self:
        return replace(self, edited={path: file for path, file in self.edited.items() if path not in paths})

    @property
    def came_or_went(self) -> list[str]:
        return [*self.added, *self.removed]

    @property
    def paths(self) -> list[str]:
        return [*self.added, *self.removed, *self.edited]
