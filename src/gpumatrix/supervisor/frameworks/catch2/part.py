"""Writes Catch2's specs for exactly some of a program's tests."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Iterable

from ..xml.catalogue import Catalogue, Entry
from . import test_spec


def specs_for(tests: list[str], catalogue: Catalogue, own: str) -> list[str]:
    """The lines of an --input-file. The user's `own` spec stays, since it may rule out a test of the same name."""
    wanted = set(tests)
    others: dict[str, list[Entry]] = defaultdict(list)
    for test, entry in catalogue.entries.items():
        if test not in wanted:
            others[entry.name.lower()].append(entry)
    conditions = ["".join(patterns) for patterns in test_spec.alternatives(own)] or [""]
    specs = []
    for test in tests:
        entry = catalogue.entries.get(test) or Entry(test, "", 0)
        spec = _only(entry, others.get(entry.name.lower(), [])) + _without_lookalikes(entry.name, others)
        specs += [spec + condition for condition in conditions]
    return specs or [f'"*"{test_spec.NOTHING}']  # an empty file would select all


def _only(entry: Entry, namesakes: list[Entry]) -> str:
    """Their tags tell them apart."""
    if not namesakes:
        return test_spec.exactly(entry.name)
    foreign = {tag for other in namesakes for tag in _tags(other)} - _tags(entry)
    return test_spec.exactly(entry.name, sorted(_tags(entry)), sorted(foreign))


def _without_lookalikes(name: str, others: Iterable[str]) -> str:
    """A star at either end of a name selects more than that test."""
    if not name.startswith("*") and not name.endswith("*"):
        return ""
    lookalikes = [other for other in others if name.lower() in other and other != name.lower()]
    return "".join(f"~{test_spec.exactly(other)}" for other in lookalikes)


def _tags(entry: Entry) -> set[str]:
    return set(re.findall(r"\[([^\]]*)\]", entry.tags.lower()))
