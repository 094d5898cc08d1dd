"""waives.txt: the tests that upstream's CI skips, everywhere or on one platform."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from gpumatrix.projects.tensorrt_llm.checkout import text_of
from gpumatrix.projects.tensorrt_llm.ci.entries import Entry, read_entry

FILE = "tests/integration/test_lists/waives.txt"
_PLATFORM = re.compile(r"(?:full:([^/\s]+)/)?(.*)")


@dataclass
class Waives:
    lines: list[tuple[str | None, Entry]] = field(default_factory=list)  # each with its platform
    problems: list[str] = field(default_factory=list)

    def on(self, platforms: Collection[str]) -> dict[str, Entry]:
        """By id. A platform is a stage's name up to its first hyphen, or smNN."""
        return {entry.id: entry for platform, entry in self.lines if platform is None or platform in platforms}


def read_waives(root: Path) -> Waives:
    waives = Waives()
    for number, line in enumerate(text_of(root / FILE).split("\n"), 1):
        if not (text := line.partition("#")[0].strip()):
            continue
        platform, rest = _PLATFORM.findall(text)[0]
        try:
            waives.lines.append((platform or None, read_entry(rest, f"waives.txt:{number}")))
        except ValueError as error:
            waives.problems.append(f"{FILE}:{number} cannot be read, and waives nothing: {error}")
    return waives
