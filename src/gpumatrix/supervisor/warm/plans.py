"""Keeps what each kind of process of a launch imports, for later attempts and runs.

A plan's `steps` are the names of modules, in the order of their imports. Between them stand the variables that the
program has changed by then: (name, value), or (name,) where the value is not known. Its `code` is what has run
between those imports (own_code.py). No server loads the steps from its `end` on. Its `tests` are checksums of what was
collected.

The plan of a process that runs tests ends with their collection. With `warm-first-test` it has a long plan too, with
the imports of its first test. Any function may run between those, so it holds only until any edit to their files.
"""

from __future__ import annotations

import os
import zlib
from contextlib import suppress
from typing import Any, Iterable, Mapping, Tuple, Union

from . import wire
from .own_code import Signatures
from .tree import MOST_DOUBTS

Step = Union[str, Tuple[Any, ...]]
FEWEST_LATE_MODULES = 50  # for which a long plan is kept
OTHER_TESTS = "it does not collect or skip the same tests as before"
_UNDOUBTED = {"doubts": 0, "doubt": None, "end": None}


class Plans:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._of_heads, self._exact = Signatures(), Signatures(is_exact=True)
        self._seen: dict[str, list[Step]] = {}  # by kind: what all of its processes have had in common
        self._code: dict[str, dict[str, bool]] = {}  # by kind: the own files of any of them
        self._tests: dict[str, set[int]] = {}  # by short kind: what all of them have collected

    def mark_edited(self) -> None:
        """Has those kinds start afresh whose code has changed since they last did."""
        with suppress(OSError):
            for kind in (name for name in os.listdir(self._folder) if name.isalnum()):
                if plan := self._load(kind):
                    edited = self.unproved_file(kind, {path: entry[3] for path, entry in plan["code"].items()})
                    if edited != plan["edited"]:
                        wire.save(f"{self._folder}/{kind}", {**plan, "edited": edited})

    def unproved_file(self, kind: str, files: Mapping[str, bool]) -> str | None:
        """The name of one of these files that no fresh process of this kind has run as it is now."""
        path = self._signatures(kind).first_change(files, (self._load(kind) or {}).get("code", {}))
        return path and os.path.basename(path)

    def add(self, kind: str, steps: list[Step], files: Mapping[str, bool]) -> None:
        self._seen[kind] = common(self._seen.get(kind, steps), steps)
        code = self._code.setdefault(kind, {})
        code.update({path: is_whole or code.get(path, False) for path, is_whole in files.items()})

    def add_tests(self, kind: str, tests: Iterable[str]) -> None:
        own = _checksums(tests)
        self._tests[_short_kind(kind)] = self._tests.get(_short_kind(kind), own) & own

    def has_lost_tests(self, kind: str, tests: Iterable[str]) -> bool:
        """A fresh process will show whether that comes from warm start, or from an edit."""
        if not (plan := self._load(kind)) or plan["tests"] <= _checksums(tests):
            return False
        with suppress(OSError):
            wire.save(f"{self._folder}/{kind}", {**plan, "has_lost_tests": True})
        return True

    def note_doubt(self, kind: str, why: str, module: str | None) -> None:
        """A second doubt in a row, or a long plan's first, ends it before that module. Or else it is given up."""
        if plan := self._load(kind):
            plan.update(doubts=plan["doubts"] + 1, doubt=why)
            steps = plan["steps"][: plan["steps"].index(plan["end"])] if plan["end"] else plan["steps"]
            if (plan["doubts"] >= MOST_DOUBTS or _is_long(kind)) and module in steps:
                plan.update(doubts=MOST_DOUBTS - 1, end=module)
            with suppress(OSError):
                wire.save(f"{self._folder}/{kind}", plan)

    def save(self, is_whole: bool, proven: set[str]) -> None:
        """Only a job that has run all tests can let a plan grow. The kinds in `proven` have been warm, and right."""
        with suppress(OSError):
            os.makedirs(self._folder, exist_ok=True)
            seen = {kind: steps for kind, steps in self._seen.items() if not self._adds_little(kind)}
            for kind, steps in seen.items():
                self._save(kind, steps, is_whole, kind in proven)
            kept = {*seen, *map(_short_kind, self._seen)}
            for name in os.listdir(self._folder) if is_whole and kept else ():
                if name.partition("-")[0] not in kept:
                    os.unlink(f"{self._folder}/{name}")

    def _adds_little(self, kind: str) -> bool:
        if not _is_long(kind):
            return False
        short = self._seen.get(_short_kind(kind)) or (self._load(_short_kind(kind)) or {}).get("steps", [])
        return len(_modules(self._seen[kind]) - _modules(short)) < FEWEST_LATE_MODULES

    def _save(self, kind: str, steps: list[Step], is_whole: bool, is_proven: bool) -> None:
        path, stored = f"{self._folder}/{kind}", self._load(kind)
        old: dict[str, Any] = stored or {"steps": steps, "code": {}, "edited": None, "tests": set(), **_UNDOUBTED}
        code = self._signatures(kind).of_files(self._code[kind], old["code"])
        new: dict[str, Any] = {**old, "steps": steps, "code": code, "edited": None}
        new["tests"] = self._tests.get(_short_kind(kind), set())
        if not is_whole:
            new.update(steps=common(steps, old["steps"]), code=code if old["edited"] else {**old["code"], **code})
        # A warm process reports a few modules less, which every server has from its start.
        has_other_modules = _modules(new["steps"]) != _modules(old["steps"]) and not is_proven
        if new["end"] not in new["steps"]:
            new["end"] = None
        if has_other_modules or (old["edited"] and not _is_long(kind)):
            new.update(_UNDOUBTED)
        elif is_proven:
            new.update(doubts=0)
        if new.pop("has_lost_tests", False) and not is_proven and not old["edited"] and old["tests"] <= new["tests"]:
            new.update(doubts=MOST_DOUBTS, doubt=OTHER_TESTS)
        if has_other_modules and os.path.exists(f"{path}-unfit"):
            os.unlink(f"{path}-unfit")
        if new != stored:
            wire.save(path, new)

    def _signatures(self, kind: str) -> Signatures:
        return self._exact if _is_long(kind) else self._of_heads

    def _load(self, kind: str) -> dict[str, Any] | None:
        plan: dict[str, Any] | None = wire.load(f"{self._folder}/{kind}")
        return plan


def long_kind(kind: str) -> str:
    return _short_kind(kind) + wire.LONG


def _short_kind(kind: str) -> str:
    return kind.partition(wire.LONG)[0]


def _is_long(kind: str) -> bool:
    return kind.endswith(wire.LONG)


def common(first: list[Step], second: list[Step]) -> list[Step]:
    others = set(second)
    return [step if step in others else step[:1] for step in first if step in others or not isinstance(step, str)]


def _checksums(tests: Iterable[str]) -> set[int]:
    return {zlib.crc32(ascii(test).encode()) for test in tests}


def _modules(steps: list[Step]) -> set[str]:
    return {step for step in steps if isinstance(step, str)}
