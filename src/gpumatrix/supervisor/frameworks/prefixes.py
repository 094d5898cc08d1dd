"""Shortens a list of names that a filter is to exclude."""

from __future__ import annotations

import os
from bisect import bisect
from typing import Iterable

LONGEST_ARGUMENT = 100_000  # bytes; Linux allows 128 KiB


def distinguishing_lengths(wanted: Iterable[str], others: Iterable[str]) -> dict[str, int]:
    """The length of each other name's shortest start with which no wanted name starts."""
    in_order = sorted(wanted)
    lengths = {}
    for name in others:
        place = bisect(in_order, name)
        neighbours = in_order[max(0, place - 1) : place + 1]
        shared = max((len(os.path.commonprefix([name, each])) for each in neighbours), default=0)  # noqa: RUF071
        lengths[name] = shared + 1
    return lengths


def glob_for(name: str, length: int) -> str:
    return name if length >= len(name) else f"{name[:length]}*"
