"""Keeps what each kind of process of a launch imports, for later attempts and runs.

A plan's `steps` are the names of modules, in the order of their imports. Between them stand the variables that the
program has changed by then: (name, value), or (name,) where the value is not known. Its `code` is what has run
between those imports (own_code.py). No server loads the steps from its `end` on.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any, Mapping, Tuple, Union

from . import wire
from .own_code import Signatures
from .tree import MOST_DOUBTS

Step = Union[str, Tuple[Any, ...]]
_UNDOUBTED = {"doubts": 0, "doubt": None, "end": None}


class Plans:
    def __init__(self, folder: str) -> None:
        self._folder, self._signatures = folder, Signatures()
        self._seen: dict[str, list[Step]] = {}  # by kind: what all of its processes have had in common
        self._code: dict[str, dict[str, bool]] = {}  # by kind: the own files of any of them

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
        path = self._signatures.first_change(files, (self._load(kind) or {}).get("code", {}))
        return path and os.path.basename(path)

    def add(self, kind: str, steps: list[Step], files: Mapping[str, bool]) -> None:
        self._seen[kind] = common(self._seen.get(kind, steps), steps)
        code = self._code.setdefault(kind, {})
        code.update({path: is_whole or code.get(path, False) for path, is_whole in files.items()})

    def note_doubt(self, kind: str, why: str, module: str | None) -> None:
        """A second doubt in a row ends the plan before that module. Where that is no help, it is given up."""
        if plan := self._load(kind):
            plan.update(doubts=plan["doubts"] + 1, doubt=why)
            steps = plan["steps"][: plan["steps"].index(plan["end"])] if plan["end"] else plan["steps"]
            if plan["doubts"] >= MOST_DOUBTS and module in steps:
                plan.update(doubts=MOST_DOUBTS - 1, end=module)
            with suppress(OSError):
                wire.save(f"{self._folder}/{kind}", plan)

    def save(self, is_whole: bool, proven: set[str]) -> None:
        """Only a job that has run all tests can let a plan grow. The kinds in `proven` have been warm, and right."""
        with suppress(OSError):
            os.makedirs(self._folder, exist_ok=True)
            for kind, steps in self._seen.items():
                self._save(kind, steps, is_whole, kind in proven)
            for name in os.listdir(self._folder) if is_whole and self._seen else ():
                if name.partition("-")[0] not in self._seen:
                    os.unlink(f"{self._folder}/{name}")

    def _save(self, kind: str, steps: list[Step], is_whole: bool, is_proven: bool) -> None:
        path, stored = f"{self._folder}/{kind}", self._load(kind)
        old: dict[str, Any] = stored or {"steps": steps, "code": {}, "edited": None, **_UNDOUBTED}
        code = self._signatures.of_files(self._code[kind], old["code"])
        new: dict[str, Any] = {**old, "steps": steps, "code": code, "edited": None}
        if not is_whole:
            new.update(steps=common(steps, old["steps"]), code=code if old["edited"] else {**old["code"], **code})
        # A warm process reports a few modules less, which every server has from its start.
        has_other_modules = _modules(new["steps"]) != _modules(old["steps"]) and not is_proven
        if new["end"] not in new["steps"]:
            new["end"] = None
        if has_other_modules or old["edited"]:
            new.update(_UNDOUBTED)
        elif is_proven:
            new.update(doubts=0)
        if has_other_modules and os.path.exists(f"{path}-unfit"):
            os.unlink(f"{path}-unfit")
        if new != stored:
            wire.save(path, new)

    def _load(self, kind: str) -> dict[str, Any] | None:
        plan: dict[str, Any] | None = wire.load(f"{self._folder}/{kind}")
        return plan


def common(first: list[Step], second: list[Step]) -> list[Step]:
    others = set(second)
    return [step if step in others else step[:1] for step in first if step in others or not isinstance(step, str)]


def _modules(steps: list[Step]) -> set[str]:
    return {step for step in steps if isinstance(step, str)}
