"""Keeps what each kind of process of a launch imports, for later attempts and runs.

A plan's `steps` are the names of modules, in the order of their imports. Between them stand the variables that the
program has changed by then: (name, value), or (name,) where the value is not the same each time.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any, Tuple, Union

from . import wire

Step = Union[str, Tuple[Any, ...]]


class Plans:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._seen: dict[str, list[Step]] = {}  # by kind: what all of its processes have had in common

    def add(self, kind: str, steps: list[Step]) -> None:
        self._seen[kind] = common(self._seen.get(kind, steps), steps)

    def note_doubt(self, kind: str, why: str) -> None:
        if plan := wire.load(f"{self._folder}/{kind}"):
            with suppress(OSError):
                wire.save(f"{self._folder}/{kind}", {**plan, "doubts": plan["doubts"] + 1, "doubt": why})

    def save(self, is_whole: bool, proven: set[str]) -> None:
        """Only a job that has run all tests can let a plan grow. The kinds in `proven` have been warm, and right."""
        with suppress(OSError):
            os.makedirs(self._folder, exist_ok=True)
            for kind, steps in self._seen.items():
                self._save(f"{self._folder}/{kind}", steps, is_whole, kind in proven)
            for name in os.listdir(self._folder) if is_whole and self._seen else ():
                if name.partition("-")[0] not in self._seen:
                    os.unlink(f"{self._folder}/{name}")

    def _save(self, path: str, steps: list[Step], is_whole: bool, is_proven: bool) -> None:
        old = wire.load(path) or {"steps": steps, "doubts": 0, "doubt": None}
        new = {**old, "steps": steps if is_whole else common(steps, old["steps"])}
        has_other_modules = _modules(new["steps"]) != _modules(old["steps"])
        if is_proven or has_other_modules:
            new.update(doubts=0, doubt=None)
        if has_other_modules and os.path.exists(f"{path}-unfit"):
            os.unlink(f"{path}-unfit")
        if new != old or not os.path.exists(path):
            wire.save(path, new)


def common(first: list[Step], second: list[Step]) -> list[Step]:
    others = set(second)
    return [step if step in others else step[:1] for step in first if step in others or not isinstance(step, str)]


def _modules(steps: list[Step]) -> set[str]:
    return {step for step in steps if isinstance(step, str)}
